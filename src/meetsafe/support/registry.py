"""Things that users pick by name. Listing the names does not import PyTorch."""

import inspect
import math
import pkgutil
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping
from numbers import Integral, Real
from typing import Any, TypeVar

Made = TypeVar("Made")


def _unmet_requirement(default: object, value: Any, may_be_zero: bool) -> str | None:
    """Return what an option with this default must be, or None if the value is acceptable."""
    if isinstance(default, bool):
        return None if isinstance(value, bool) else "true or false"
    if isinstance(default, int):
        least = 0 if may_be_zero or default == 0 else 1
        fits = isinstance(value, Integral) and int(value) >= least
        return None if fits else f"a whole number of at least {least}"
    if isinstance(default, float):
        return None if isinstance(value, Real) and 0 <= float(value) < math.inf else "0 or more"
    return None


def check_choice(name: str, value: str, choices: Collection[str]) -> None:
    """Raise a ValueError that lists the choices, unless the value is one of them."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


class Registry(MutableMapping[str, Callable[..., Made]]):
    """Maps names to the classes or functions that make things from keyword options.

    Args:
        what: What the things are called in error messages, such as "attack".
        makers: The built-in entries. One given as "module:name" is imported when it is first used.
        may_be_zero: Integer options that may be 0 although their default is not.
    """

    def __init__(
        self,
        what: str,
        makers: Mapping[str, Callable[..., Made] | str],
        may_be_zero: Collection[str] = (),
    ) -> None:
        self.what, self.may_be_zero = what, may_be_zero
        self._makers, self._built_in = dict(makers), set(makers)

    def __getitem__(self, name: str) -> Callable[..., Made]:
        maker = self._makers[name]
        found: Callable[..., Made] = (
            pkgutil.resolve_name(maker) if isinstance(maker, str) else maker
        )
        return found

    def __setitem__(self, name: str, maker: Callable[..., Made]) -> None:
        self._makers[name] = maker

    def __delitem__(self, name: str) -> None:
        del self._makers[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._makers)

    def __len__(self) -> int:
        return len(self._makers)

    @property
    def added(self) -> list[str]:
        """The names that plugins have added."""
        return [name for name in self if name not in self._built_in]

    def import_all(self) -> None:
        """Import every entry now, so that the classes that its module defines are known."""
        list(self.values())

    def options(self, name: str) -> Mapping[str, inspect.Parameter]:
        """Return the options that an entry takes. An unknown name raises ValueError."""
        if name not in self:
            raise ValueError(f"unknown {self.what} {name!r}; choose from {', '.join(self)}")
        return inspect.signature(self[name]).parameters

    def make(self, name: str, /, **options: Any) -> Made:
        """Make the named thing. An unknown name or option, or a bad value, raises ValueError."""
        known = self.options(name)
        if unknown := [option for option in options if option not in known]:
            raise ValueError(
                f"the {self.what} {name!r} has no option {unknown[0]!r}; "
                f"it takes {', '.join(known) or 'none'}"
            )
        for option, value in options.items():
            if wanted := _unmet_requirement(
                known[option].default, value, option in self.may_be_zero
            ):
                raise ValueError(f"{option} must be {wanted}, not {value!r}")
        return self[name](**options)
