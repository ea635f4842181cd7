"""Reads a TOML file into a pydantic model. Each error names the file, the line and the cause."""

import difflib
import os
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

from pydantic import AfterValidator, BaseModel, BeforeValidator, ValidationError, ValidationInfo

from grading.errors import UsageError, format_validation_cause
from integration.primitives.text_files import read_text

KeyPath = tuple[str | int, ...]

_MESSAGES_BY_ERROR_TYPE = {
    "model_type": "should be a section with settings",
    "string_type": "should be text in quotes",
    "tuple_type": 'should be a list, such as ["one", "two"]',
    "dict_type": 'should be a table, such as { key = "value" }',
    "path_type": "should be a path in quotes",
}
_BACKSLASH_HINT = r"Write a Windows path in single quotes: 'C:\slides'"
_SYNTAX_RULES = (
    r"""Write name = "text" in straight quotes, a Windows path in single quotes ('C:\slides'), """
    "true and false in lower case, numbers with a decimal point, and a repeated section in double brackets."
)


def resolve_settings_path(path: str | Path, info: ValidationInfo) -> Path:
    """Return `path` with `~` expanded, relative to the directory of the TOML file that is being validated."""
    return Path(os.path.normpath(Path(info.context or "", Path(path).expanduser())))


SettingsPath = Annotated[Path, AfterValidator(resolve_settings_path)]
ONE_OR_MORE = BeforeValidator(lambda value: [value] if isinstance(value, str | dict) else value)


class _SettingError(Exception):
    def __init__(self, key_path: KeyPath, cause: str) -> None:
        self.key_path, self.cause = key_path, cause


def read_settings[Settings: BaseModel](
    path: Path, model: type[Settings], *, allow_multiline: bool = False
) -> Settings:
    """Validate the TOML file at `path` against `model`. Raises UsageError, which never repeats a value.

    Control characters in strings are an error, unless `allow_multiline` is set.
    """
    text = read_text(path)
    try:
        document = _parse_toml(path, text)
        if not allow_multiline:
            _check_control_characters(document, ())
        return model.model_validate(_normalise_keys(document, model, ()), context=path.absolute().parent)
    except _SettingError as error:
        errors = [(error.key_path, error.cause)]
    except ValidationError as error:
        errors = [
            (detail["loc"], _MESSAGES_BY_ERROR_TYPE.get(detail["type"]) or format_validation_cause(detail))
            for detail in error.errors()
        ]
    # Not chained: pydantic's message contains the values, and one may be a password.
    raise UsageError(
        "\n".join(f"{path}{_format_location(text, key_path, model)}: {cause}" for key_path, cause in errors)
    )


def _parse_toml(path: Path, text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except RecursionError as error:
        raise UsageError(f"{path}: its brackets are nested too deeply") from error
    except ValueError as error:
        cause, _, position = str(error).partition(" (at ")
        line_number = match[1] if (match := re.match(r"line (\d+)", position)) else text.count("\n") + 1
        raise UsageError(f"{path}, line {line_number}: invalid TOML ({cause}). {_SYNTAX_RULES}") from None


def _check_control_characters(value: object, key_path: KeyPath) -> None:
    r"""TOML accepts "C:\temp\new", and reads it with a tab and a line feed."""
    if isinstance(value, str) and any(character < " " for character in value):
        raise _SettingError(key_path, f"holds a control character. {_BACKSLASH_HINT}")
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            _check_control_characters(item, (*key_path, key))


def _normalise_key(key: str) -> str:
    return key.strip().lower().replace("-", "_")


def _get_section_model(annotation: object) -> type[BaseModel] | None:
    options = (annotation, *get_args(annotation))
    return next(
        (option for option in options if isinstance(option, type) and issubclass(option, BaseModel)), None
    )


def _normalise_keys(value: Any, model: type[BaseModel] | None, key_path: KeyPath) -> Any:
    """Return `value` with normalised keys. Raises _SettingError for an unknown or repeated key."""
    if isinstance(value, list):
        return [_normalise_keys(item, model, (*key_path, index)) for index, item in enumerate(value)]
    if not isinstance(value, dict):
        return value
    if model is None:
        return {key: _normalise_keys(item, None, key_path) for key, item in value.items()}
    normalised = {}
    for key, item in value.items():
        if (name := _normalise_key(key)) not in model.model_fields:
            raise _SettingError((*key_path, key), f"is not a setting. {_format_key_hint(name, model)}")
        if name in normalised:
            raise _SettingError((*key_path, key), "is given twice")
        normalised[name] = _normalise_keys(
            item, _get_section_model(model.model_fields[name].annotation), (*key_path, name)
        )
    return normalised


def _format_key_hint(name: str, model: type[BaseModel]) -> str:
    for section, field in model.model_fields.items():
        if (section_model := _get_section_model(field.annotation)) and name in section_model.model_fields:
            return f"It belongs under {_format_section_header(section, model)}"
    if close_matches := difflib.get_close_matches(name, model.model_fields, n=1, cutoff=0.5):
        return f"Did you mean '{close_matches[0]}'?"
    return f"Here you can set: {', '.join(model.model_fields)}"


def _format_section_header(section: str, model: type[BaseModel]) -> str:
    field = model.model_fields.get(_normalise_key(section))
    return f"[[{section}]]" if field and get_origin(field.annotation) is tuple else f"[{section}]"


def _find_key_lines(text: str) -> Iterator[tuple[KeyPath, int]]:
    """Yield the key path and line number of each section and setting. This is a heuristic, not a parser."""
    section: KeyPath = ()
    section_indices: dict[str, int] = {}
    for number, line in enumerate(text.split("\n"), 1):
        if header := re.match(r"\s*\[+\s*([\w-]+)\s*\]", line):
            name = _normalise_key(header[1])
            section_indices[name] = section_indices.get(name, -1) + 1
            section = (name, section_indices[name])
            yield section, number
        elif setting := re.match(r"""\s*["']?([^=#"']+)["']?\s*=""", line):
            name = _normalise_key(setting[1])
            yield (*section, name) if section else (name, 0), number


def _format_location(text: str, key_path: KeyPath, model: type[BaseModel]) -> str:
    if not key_path:
        return ""
    names = [part for part in key_path if isinstance(part, str)]
    section_index = key_path[1] if len(key_path) > 1 and isinstance(key_path[1], int) else 0
    line_key: KeyPath = (_normalise_key(names[0]), section_index, *map(_normalise_key, names[1:2]))
    lines = dict(_find_key_lines(text))
    line = lines.get(line_key) or lines.get(line_key[:2])
    description = (
        f"'{names[1]}' in {_format_section_header(names[0], model)}" if len(names) > 1 else f"'{names[0]}'"
    )
    return f"{f', line {line}' if line else ''}, {description}"
