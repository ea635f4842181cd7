"""docs/api.md lists the whole Python API, and every public name documents its parameters."""

import doctest
import inspect
import re
from pathlib import Path

import pytest

import slidegrade

PAGE = Path(__file__).parents[2] / "docs" / "api.md"
OBJECTS = {name: getattr(slidegrade, name) for name in slidegrade.__all__ if name != "__version__"}
FUNCTION_NAMES = [name for name, value in OBJECTS.items() if inspect.isfunction(value)]
CLASS_NAMES = [
    name for name, value in OBJECTS.items() if inspect.isclass(value) and not issubclass(value, Exception)
]


def test_the_reference_page_lists_every_public_name():
    listed_names = re.findall(r"^\| `(\w+)", PAGE.read_text("utf-8"), re.MULTILINE)
    assert set(slidegrade.__all__) - set(listed_names) == set()


@pytest.mark.parametrize("name", FUNCTION_NAMES + CLASS_NAMES)
def test_the_docstring_describes_every_parameter(name):
    docstring = inspect.getdoc(OBJECTS[name])
    documented_names = re.findall(r"^    (\w+): \S", docstring, re.MULTILINE)
    assert set(inspect.signature(OBJECTS[name]).parameters) - set(documented_names) == set()


@pytest.mark.parametrize("name", FUNCTION_NAMES)
def test_the_docstring_has_an_example_that_uses_the_function(name):
    example = inspect.getdoc(OBJECTS[name]).partition("Example:\n")[2]
    source = "".join(statement.source for statement in doctest.DocTestParser().get_examples(example))
    assert name in compile(source, name, "exec").co_names


@pytest.mark.parametrize("name", ["grade", "clean", "export", "list_models", "load_bundle", "load_model"])
def test_the_example_runs(name, example_files):
    namespace = {"slidegrade": slidegrade}
    for statement in doctest.DocTestParser().get_examples(inspect.getdoc(OBJECTS[name])):
        exec(statement.source, namespace)
