"""Things that users pick by name."""

import inspect
import math
from collections.abc import Callable, Collection
from numbers import Integral, Real
from typing import Any, TypeVar

Made = TypeVar("Made")


def _trouble(default: object, value: Any, may_be_zero: bool) -> str | None:
    """What an option should have been, judged by its default, if it is not."""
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
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


class Registry(dict[str, Callable[..., Made]]):
    """Names, each with the class or function that makes the thing from keyword options."""

    def __init__(
        self, what: str, makers: dict[str, Callable[..., Made]], may_be_zero: Collection[str] = ()
    ) -> None:
        super().__init__(makers)
        self.may_be_zero = may_be_zero
        self.what, self._built_in = what, set(makers)

    @property
    def added(self) -> list[str]:
        """The names that plugins have added."""
        return [name for name in self if name not in self._built_in]

    def make(self, name: str, **options: Any) -> Made:
        if name not in self:
            raise ValueError(f"unknown {self.what} {name!r}; choose from {', '.join(self)}")
        known = inspect.signature(self[name]).parameters
        if unknown := [option for option in options if option not in known]:
            raise ValueError(
                f"the {self.what} {name!r} has no option {unknown[0]!r}; "
                f"it takes {', '.join(known) or 'none'}"
            )
        for option, value in options.items():
            if wanted := _trouble(known[option].default, value, option in self.may_be_zero):
                raise ValueError(f"{option} must be {wanted}, not {value!r}")
        return self[name](**options)
