"""Reading `--set NAME=VALUE` as the type that the detector or attack declares for NAME."""

import inspect
import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from meetsafe.support.registry import Registry

WORDS = {"true": True, "false": False, "none": None, "null": None}
DESCRIPTIONS = {bool: "true or false", int: "a whole number", float: "a number", NoneType: "none"}


def typed_settings(registry: Registry[Any], name: str, texts: Mapping[str, str]) -> dict[str, Any]:
    """Convert each text to the type of that option of the named detector or attack.

    The type is the option's annotation, or else the type of its default.

    Raises:
        ValueError: The name is unknown, or a text is not a value of its option's type.
    """
    options = registry.options(name)
    # Annotations that are text may name things that are imported only for type checking.
    with suppress(NameError):
        options = inspect.signature(registry[name], eval_str=True).parameters
    return {key: _parsed(key, text, _declared(options.get(key))) for key, text in texts.items()}


def _declared(option: inspect.Parameter | None) -> Any:
    if option is None:
        return Any
    if option.annotation is not option.empty and not isinstance(option.annotation, str):
        return option.annotation
    return Any if option.default is None else type(option.default)


def _alternatives(declared: Any) -> list[Any]:
    """The types in a union, or the types of a Literal's values."""
    if get_origin(declared) in {Union, UnionType}:
        return [kind for member in get_args(declared) for kind in _alternatives(member)]
    return list(map(type, get_args(declared))) if get_origin(declared) is Literal else [declared]


def _is_typed_list(kind: Any) -> bool:
    origin = get_origin(kind)
    return (
        isinstance(origin, type) and issubclass(origin, Collection) and not hasattr(origin, "keys")
    )


def _items(text: str) -> list[str]:
    """The text of each item in a JSON list, or in one whose quotes the shell has removed."""
    with suppress(ValueError):
        if isinstance(items := json.loads(text, parse_int=str, parse_float=str), list):
            return [item if isinstance(item, str) else json.dumps(item) for item in items]
    return [item.strip(" '\"") for item in text.strip("[]").split(",")]


def _guessed(text: str) -> Any:
    """What the text looks like: true, false, none, a number, JSON, or else itself."""
    for parse in (int, float, json.loads):
        with suppress(ValueError):
            return parse(text)
    return WORDS.get(text.lower(), text)


def _parsed(name: str, text: str, declared: Any) -> Any:
    kinds, guess = _alternatives(declared), _guessed(text)
    lists = [kind for kind in kinds if _is_typed_list(kind)]
    is_declared = type(guess) in kinds or (type(guess) is int and float in kinds)
    if lists and (text.startswith("[") or not (is_declared or str in kinds)):
        items = [_parsed(name, item, get_args(lists[0])[0]) for item in _items(text)]
        return tuple(items) if get_origin(lists[0]) is tuple else items
    if str in kinds:
        # Where text is allowed too, convert only if nothing is lost: 1.10 is not the layer 1.1.
        return guess if is_declared and str(guess).lower() == text.lower() else text
    if is_declared or not all(kind in DESCRIPTIONS for kind in kinds):
        return guess
    raise ValueError(
        f"{name} must be {' or '.join(map(DESCRIPTIONS.__getitem__, kinds))}, not {text!r}"
    )
