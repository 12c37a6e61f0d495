"""Running the model once on a batch that several detectors read."""

from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from typing import Self

import torch
from torch import Tensor, nn

from meetsafe.detection.fitting_set import fgsm_copies
from meetsafe.models.classifier import Classifier, Trace
from meetsafe.models.classifier.layers import LOGITS
from meetsafe.support.storage import tensor_digest

MAX_BYTES = 2**30


class Memory:
    """What one module gave for batches of images. It is used only within `sharing`.

    When it is full the largest tensors go first, since each tensor saves one pass at any size.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module, self.is_on = module, False
        self._tensors: dict[Hashable, Tensor] = {}

    @contextmanager
    def sharing(self) -> Iterator[None]:
        self.is_on = True
        try:
            yield
        finally:
            self.is_on = False

    def clear(self) -> None:
        self._tensors.clear()

    def recalled(
        self, key: Hashable, names: Collection[str], compute: Callable[[], dict[str, Tensor]]
    ) -> dict[str, Tensor]:
        """Return copies of the named tensors. If any is missing, `compute` must give them all."""
        if all((key, name) in self._tensors for name in names):
            return {name: self._tensors[key, name].clone() for name in names}
        found = compute()
        self._tensors |= {(key, name): tensor.clone() for name, tensor in found.items()}
        sizes = {place: tensor.nbytes for place, tensor in self._tensors.items()}
        excess = sum(sizes.values()) - MAX_BYTES
        for place in sorted(sizes, key=sizes.__getitem__, reverse=True):
            if excess > 0:
                excess -= self._tensors.pop(place).nbytes
        return found


@dataclass(frozen=True, eq=False)
class SharedClassifier(Classifier):
    """A classifier that remembers its passes. Its answers are exactly those of a plain one."""

    memory: Memory = field(kw_only=True)

    @classmethod
    def of(cls, classifier: Classifier) -> Self:
        own = {each.name: getattr(classifier, each.name) for each in fields(Classifier)}
        return cls(**own, memory=Memory(classifier.module))

    def trace(self, images: Tensor, layers: Collection[str] = ()) -> Trace:
        run = super().trace
        if (key := self.key_for(images)) is None:
            return run(images, layers)
        names = {*layers, LOGITS}
        found = self.memory.recalled(key, names, lambda: run(images, names).features)
        logits = found[LOGITS][..., 0]
        return Trace(logits, logits.argmax(1), {name: found[name] for name in layers})

    def key_for(self, images: Tensor) -> Hashable | None:
        """Return all that decides a pass over these images, or None if it must really be run."""
        how = self.execution
        if (
            not self.memory.is_on
            or self.module is not self.memory.module
            # A GPU runs a pass sooner than its images can be hashed.
            or self.module_device.type != "cpu"
            or torch.is_grad_enabled()
            or how.fresh_draws
            or how.generator is not None
            # This copy is still being tuned.
            or (self.copy and not how.tuned)
            # Someone may be reading the pass through a hook.
            or any(m._forward_hooks or m._forward_pre_hooks for m in self.module.modules())
        ):
            return None
        tuning = self.copy and (self.copy.bfloat16, how.inference_only, frozenset(how.taps))
        return tensor_digest(images), images.stride(), how.channels_last, tuning


@fgsm_copies.register
def _shared_fgsm_copies(classifier: SharedClassifier, clean: Tensor) -> Tensor:
    attack = fgsm_copies.dispatch(Classifier)
    if (key := classifier.key_for(clean)) is None:
        return attack(classifier, clean)
    made = classifier.memory.recalled(("fgsm", key), [""], lambda: {"": attack(classifier, clean)})
    return made[""]
