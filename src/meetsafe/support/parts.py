"""The fitted parts of a guard, which can be described in JSON and rebuilt from it."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn


class Part(nn.Module):
    """A module that can be saved without pickling any code.

    Attributes:
        kind: The name of the class in files.
        settings: The attributes that the constructor takes back. Fitting leaves them as they are.
        learned: The attributes that fitting sets to plain values, such as a chosen layer's name.
        fitted: The tensors that fitting sets. They are buffers, and start empty.
    """

    kind: ClassVar[str]
    settings: ClassVar[tuple[str, ...]] = ()
    learned: ClassVar[tuple[str, ...]] = ()
    fitted: ClassVar[tuple[str, ...]] = ()
    _kinds: ClassVar[dict[str, type["Part"]]] = {}

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            Part._kinds[cls.kind] = cls

    def __init__(self) -> None:
        super().__init__()
        for name in self.fitted:
            self.register_buffer(name, torch.empty(0))

    def __setattr__(self, name: str, value: Any) -> None:
        # Files keep one memory layout, and a product in another would round differently.
        super().__setattr__(name, value.contiguous() if name in self.fitted else value)

    def describe(self) -> dict[str, Any]:
        """Return all that `rebuild` needs, apart from the tensors."""
        # An inherited kind would come back as the parent class.
        if "kind" not in vars(type(self)):
            raise ValueError(f"{type(self).__name__} needs a `kind` of its own to be saved")
        names = *self.settings, *self.learned
        return {"kind": self.kind, **{name: getattr(self, name) for name in names}}

    @classmethod
    def rebuild(cls, description: Mapping[str, Any], **arguments: Any) -> Self:
        """Make a part from its description, and from any arguments that a file cannot hold."""
        values = dict(description)
        make = cls._kinds.get(kind := values.pop("kind"))
        if make is None or not issubclass(make, cls):
            raise ValueError(
                f"it uses {kind!r}, which is unknown here; load its plugin, or upgrade"
            )
        learned = {name: values.pop(name) for name in make.learned}
        part = make(**values, **arguments)
        vars(part).update(learned)
        return part


def restore_buffers(module: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Load buffers as `load_state_dict` does, but give each its stored shape and type."""
    for path, owner in module.named_modules():
        for name, _ in list(owner.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(owner, name, tensors[f"{path}.{name}".lstrip(".")])
