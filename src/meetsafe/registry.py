"""Things that users pick by name."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

Made = TypeVar("Made")


class Registry(dict[str, Callable[..., Made]]):
    """Names, each with the class or function that makes the thing from keyword options."""

    def __init__(self, what: str, makers: dict[str, Callable[..., Made]]) -> None:
        super().__init__(makers)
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
        return self[name](**options)
