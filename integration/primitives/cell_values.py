"""Recognises values that a spreadsheet has substituted for an identifier."""

import re
from decimal import ROUND_HALF_UP, Context, Decimal
from itertools import combinations

from integration.primitives.names import normalise_name

# The patterns apply to folded text. Error values are localised: #N/A, #NV, #WERT!, #¡VALOR!, Err:502.
_PLACEHOLDER = re.compile(
    r"#\D*[!?]|#\D+/0!?|#\D+/\D+|#(?:nv|nb|getting_data|saknas|puuttuu|hiányzik|yok)|err:\d{3}"
    r"|[\W_]*(?:n[./]?[ad]|nan|nat|null|nil|none|unk|unknown|missing|blank|empty|undefined|tb[acd]|pending"
    r"|not(?:available|applicable|known|found)|anonymous|anonymi[sz]ed|redacted|false|x{3,})?[\W_]*"
)
_NUMBER = re.compile(r"""(?:'|=")?([0-9]{1,40}(?:[.,][0-9]{1,40})?(?:e\+?[0-9]{1,3})?)"?""")
_ROUNDED_NUMBER = re.compile(r"[0-9](?:[.,][0-9]+)?e\+[0-9]{1,3}")
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_DATE_PART = rf"([0-9]{{1,4}}(?![0-9])|(?:{'|'.join(_MONTHS)})[a-z]{{0,6}})"
_DATE = re.compile(rf"{_DATE_PART}[-/.]?{_DATE_PART}(?:[-/.]{_DATE_PART})?(?:[t ]0?0:00(?::00)?)?")
_SPREADSHEET_DIGITS = 15


def is_placeholder(value: str) -> bool:
    """Whether `value` is a spreadsheet error value or a conventional marker for missing data."""
    return _PLACEHOLDER.fullmatch(normalise_name(value)) is not None


def is_rounded_number(value: str) -> bool:
    """Whether `value` is in the form 1.23E+10, which many different identifiers are saved as."""
    return _ROUNDED_NUMBER.fullmatch(normalise_name(value)) is not None


def normalise_number(value: str) -> str:
    """Return "123" for 00123, '00123 and 123.0. A rounded number or any other text is returned unchanged."""
    if (number := _parse_number(value)) is None or is_rounded_number(value):
        return value
    whole, _, fraction = f"{number:f}".partition(".")
    return f"{whole}.{fraction.rstrip('0')}".rstrip(".")


def get_lossy_keys_of_name(name: str) -> set[object]:
    """Return keys that intersect `get_lossy_keys_of_cell` of each rounded number or date that `name` can become."""
    keys: set[object] = {tuple(parts)} if (parts := _parse_date(name)) else set()
    if (number := _parse_number(name)) is not None:
        precisions = range(1, _SPREADSHEET_DIGITS + 1)
        keys |= {Context(precision, ROUND_HALF_UP).create_decimal(number) for precision in precisions}
    return keys


def get_lossy_keys_of_cell(value: str) -> list[object]:
    """See `get_lossy_keys_of_name`. A spreadsheet reorders the parts of a date, and adds a missing one."""
    if is_rounded_number(value):
        return [_parse_number(value)]
    parts = _parse_date(value)
    return [*combinations(parts, 2), *combinations(parts, 3)]


def _parse_number(value: str) -> Decimal | None:
    match = _NUMBER.fullmatch(normalise_name(value))
    return Decimal(match[1].replace(",", ".")) if match else None


def _parse_date(value: str) -> list[int]:
    """Return the sorted day, month and two-digit year of 3-12, MAR1 or 12/03/2027; empty for other text."""
    match = _DATE.fullmatch(value.casefold())
    parts = filter(None, match.groups()) if match else ()
    numbers = (int(part) if part.isdigit() else _MONTHS.index(part[:3]) + 1 for part in parts)
    return sorted(number % 100 if 1900 <= number < 2100 else number for number in numbers)
