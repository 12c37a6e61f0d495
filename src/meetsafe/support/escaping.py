"""Keeping other people's text harmless in a terminal or a spreadsheet."""

from typing import Any

FORMULA_STARTS = ("=", "+", "-", "@")


def printable(text: object) -> str:
    """Escape control characters, so that a file name cannot send commands to the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def csv_cell(value: Any) -> Any:
    """Format a value for CSV, so that a spreadsheet will not run it as a formula."""
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str):
        return value
    return "'" * value.lstrip().startswith(FORMULA_STARTS) + printable(value)
