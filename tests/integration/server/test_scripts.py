"""OMERO runs each script in isolation, so the scripts are self-contained and duplicate their shared functions."""

import ast
import sys
from collections import defaultdict

import pytest

from grading.errors import UsageError
from integration.server.menu import render_scripts

SCRIPT_TREES = [ast.parse(text) for text in render_scripts("https://slidegrade.example.org/").values()]


def test_scripts_import_only_omero_and_the_standard_library():
    nodes = [node for tree in SCRIPT_TREES for node in ast.walk(tree)]
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    modules |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    assert {module.split(".")[0] for module in modules} - sys.stdlib_module_names == {"omero"}


def test_duplicated_functions_are_identical():
    versions = defaultdict(set)
    for tree in SCRIPT_TREES:
        for node in tree.body:
            if isinstance(node, ast.FunctionDef):
                versions[node.name].add(ast.dump(node))
    assert {name for name, definitions in versions.items() if len(definitions) > 1} == {"main"}


@pytest.mark.parametrize("url", ["slidegrade:8642", "http://me:secret@host", "http://host'\nimport os"])
def test_an_invalid_server_url_is_rejected(url):
    with pytest.raises(UsageError, match="http://HOST:PORT"):
        render_scripts(url)
