"""The user's module as a function from pixels in [0, 1] to logits and features."""

import math
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from meetsafe.bayes.noise import shared_noise
from meetsafe.bayes.sampling import repeated
from meetsafe.data.geometry import Geometry
from meetsafe.data.images import ImageSet
from meetsafe.data.labels import Classes
from meetsafe.data.sources import Source
from meetsafe.models.classifier.layers import (
    INPUT,
    LOGITS,
    Layer,
    blocks,
    survey,
    unknown_layer,
    watching,
)
from meetsafe.models.classifier.outputs import (
    OutputForm,
    Squashes,
    find_scores,
    output_form,
    to_logits,
)
from meetsafe.models.model import Model
from meetsafe.ops.layout import CHANNELS_LAST_BATCH, channels_last
from meetsafe.ops.resampling import resampled
from meetsafe.support.feedback import progress
from meetsafe.support.randomness import seeded

NOT_FINITE = "the model's output for it is NaN or infinite"

PROBE_IMAGES = 3
MAX_BATCH = 256
# Pixel values in a batch: on a CPU, larger ones fall out of cache and run slower.
CPU_BATCH_VALUES, GPU_BATCH_VALUES = 400_000, 10_000_000

# Modes, hooks and the random state belong to the module or the process, not to one wrapper.
running = threading.RLock()


@contextmanager
def plain_mode() -> Iterator[None]:
    """No gradients, inference mode or autocast, whatever the caller has turned on."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False) if torch.cuda.is_available() else nullcontext(),
    ):
        yield


@dataclass(frozen=True)
class Trace:
    """One pass: logits, the class to judge, and tapped layers as (N, channels, positions).

    `views` holds, by signal, the logits of extra views that shared the pass.
    """

    logits: Tensor
    label: Tensor
    features: dict[str, Tensor] = field(default_factory=dict)
    views: dict[object, Sequence[Tensor]] = field(default_factory=dict)


class Classifier:
    """Runs a model in eval mode, on its own device and in its own precision.

    The module is borrowed for each call and handed back as it came. A model that is random in eval
    mode has its softmax averaged over `draws` passes, the same ones for an image in any batch.
    A guard's classifier may carry a `sentinel`, which takes the same images.
    """

    draws = 8
    repeatable = True
    exact = False
    shares_passes = False
    sentinel: "Classifier | None" = None

    def __init__(
        self, model: Model, geometry: Geometry, *, seed: int = 0, batch_size: int | None = None
    ) -> None:
        self.model, self.module, self.geometry, self.seed = model, model.module, geometry, seed
        self._batch_size, self.original = batch_size, self
        self.form: OutputForm = "logits"
        with torch.no_grad(), self._borrowed(), self.seeded():
            probe = self._one_call(self.probe())
            with Squashes() as squashes:
                scores = self._scores(probe)
            scripted = any(isinstance(m, torch.jit.ScriptModule) for m in self.module.modules())
            self.form = output_form(scores, squashes, scripted=scripted)
            logits = self.bare_logits(probe)
            self.is_random = not agree(logits, self.bare_logits(probe), 1e-5)
            if self.is_random:
                with self._fixed_draws():
                    logits = self.bare_logits(probe)
            with self._fixed_draws():
                moved = self.bare_logits(torch.cat([1 - probe[1:], probe[:1]]))
            self.mixes_images = not agree(logits[:1], moved[-1:], 1e-5 if self.is_random else 1e-3)
        self.outputs = scores.shape[1]
        names = model.class_names if len(model.class_names or ()) == logits.shape[1] else None
        self.classes = Classes(logits.shape[1], names)

    @property
    def device(self) -> torch.device:
        return self._weight().device

    @property
    def members(self) -> list["Classifier"]:
        return [self] if self.sentinel is None else [self, self.sentinel]

    @property
    def batch_size(self) -> int:
        values = CPU_BATCH_VALUES if self.device.type == "cpu" else GPU_BATCH_VALUES
        channels, height, width = self.geometry.shape
        return self._batch_size or min(MAX_BATCH, max(8, values // (channels * height * width)))

    def images(self, source: Source) -> ImageSet:
        return ImageSet.of(source, self.geometry, self.batch_size)

    def probe(self) -> Tensor:
        """A few fixed, smooth images, the same on every machine and release."""
        channels, height, width = self.geometry.shape
        steps = torch.arange(PROBE_IMAGES * channels * 25, dtype=torch.float64)
        coarse = (steps.square().sin() + 1).view(PROBE_IMAGES, channels, 5, 5) / 2
        return F.interpolate(coarse, (height, width), mode="bilinear").float().to(self.device)

    @cached_property
    def layers(self) -> dict[str, Layer]:
        """Every layer that can be tapped, by name."""
        return survey(self.module, self.survey_pass, len(self._one_call(self.probe())))

    def survey_pass(self) -> None:
        """Run the module once, for hooks that want to see how it is built."""
        with torch.no_grad(), self._borrowed(), self.seeded():
            self._scores(self._one_call(self.probe()))

    def variant(self, kind: type["Classifier"], model: Model) -> "Classifier":
        """A classifier for a copy of the module, which inherits all that was found out here."""
        other = kind.__new__(kind)
        vars(other).update(vars(self), model=model, module=model.module)
        return other

    def redrawn(self) -> "Classifier":
        """The same model, with new draws on every call if it is random."""
        if not self.is_random:
            return self
        other = self.variant(type(self), self.model)
        other.repeatable = False
        return other

    def blocks(self) -> list[str]:
        """The layers worth tapping when the user names none."""
        return blocks(self.layers, self.outputs)

    def last_map(self) -> str:
        """The trunk's output: the last layer with positions, or else the head's input."""
        maps = [name for name, layer in self.layers.items() if math.prod(layer.shape) > layer.width]
        return maps[-1] if maps else self.head_input()

    def head_input(self) -> str:
        """The layer that feeds a last linear layer; the logits, if the model has none."""
        outputs = (name for name, layer in self.layers.items() if layer.shape == (self.outputs,))
        heads = [name + INPUT for name in outputs if name + INPUT in self.layers]
        return heads[-1] if heads else LOGITS

    @cached_property
    def takes_channels_last(self) -> bool:
        """Whether the model gives the same answer for input in the faster memory layout."""
        probe = self.probe()
        try:
            with torch.no_grad():
                return agree(self(probe), self(channels_last(probe)), 1e-3)
        except RuntimeError:  # `.view` on a feature map fails in that layout.
            return False

    def __call__(self, images: Tensor) -> Tensor:
        return self.trace(images).logits

    def quick_logits(self, images: Tensor) -> Tensor:
        """Logits for an extra view, which may differ from the model's own by rounding."""
        return self(channels_last(images) if self._is_quick(images) else images)

    def _is_quick(self, images: Tensor) -> bool:
        return not self.exact and len(images) >= CHANNELS_LAST_BATCH and self.takes_channels_last

    def predict(self, images: ImageSet) -> Tensor:
        """Each image's class. What an unreadable one gets means nothing."""
        labels = []
        with torch.no_grad(), progress("Classifying", len(images)) as advance:
            for batch in images.batches():
                labels.append(self.trace(batch.pixels).label.cpu())
                advance(len(batch.rows))
        return torch.cat(labels)

    def trace(self, images: Tensor, layers: Collection[str] = ()) -> Trace:
        taps = {name: self._layer(name) for name in layers if name != LOGITS}
        outputs = self._in_parts(images, partial(self._averaged, taps=taps))
        logits = outputs[LOGITS][..., 0]
        return Trace(logits, logits.argmax(1), {name: outputs[name] for name in layers})

    def drawn(
        self, images: Tensor, layers: Collection[str], generator: torch.Generator
    ) -> dict[str, Tensor]:
        """These layers in a single pass, in which every image meets the generator's same draws."""
        taps = {name: self._layer(name) for name in layers if name != LOGITS}

        def run(part: Tensor) -> dict[str, Tensor]:
            quick = self._is_quick(part)
            with self.seeded(), shared_noise(generator.clone_state()):
                return self._pass(channels_last(part) if quick else part, taps)

        return self._in_parts(images, run)

    def _in_parts(
        self, images: Tensor, run: Callable[[Tensor], dict[str, Tensor]]
    ) -> dict[str, Tensor]:
        alone = self.mixes_images and (self.repeatable or not self.is_random)
        size = 1 if alone else self.model.batch_limits[1]
        with self._borrowed():
            parts = [run(part) for part in images.to(self.device).split(size)]
        if len(parts) == 1:
            return parts[0]
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    def _layer(self, name: str) -> Layer:
        if name not in self.layers:
            raise unknown_layer(name, self.layers, self.blocks())
        return self.layers[name]

    def _averaged(self, images: Tensor, taps: dict[str, Layer]) -> dict[str, Tensor]:
        if not self.is_random:
            return self._pass(images, taps)
        passes = []

        def run() -> Tensor:
            passes.append(self._pass(images, taps))
            return passes[-1][LOGITS][..., 0]

        with self._fixed_draws() if self.repeatable else nullcontext():
            logits = repeated(self.module, run, self.draws)
        # Logits whose softmax is the mean softmax, at the passes' own level.
        level = logits.logsumexp(2, keepdim=True)
        mean = (logits - level).logsumexp(0) - math.log(self.draws) + level.mean(0)
        features = {name: torch.stack([each[name] for each in passes]).mean(0) for name in taps}
        return features | {LOGITS: mean[..., None]}

    @contextmanager
    def _fixed_draws(self) -> Iterator[None]:
        with self.seeded(), shared_noise(torch.default_generator):
            yield

    def _pass(self, images: Tensor, taps: dict[str, Layer]) -> dict[str, Tensor]:
        outputs = {}

        def seen(path: str, call: int, inputs: Any, output: Tensor) -> None:
            for name, layer in taps.items():
                if (layer.path, layer.call) == (path, call):
                    outputs[name] = layer.arranged(inputs[0] if layer.is_input else output)

        with watching(self.module, {layer.path for layer in taps.values()}, seen):
            outputs[LOGITS] = self.bare_logits(self._one_call(images))[..., None]
        return {name: output[: images.shape[0]] for name, output in outputs.items()}

    def _one_call(self, images: Tensor) -> Tensor:
        """The images, cut or padded to a batch size that the module takes."""
        fewest, most = self.model.batch_limits
        if len(images) >= fewest:
            return images[:most]
        return torch.cat([images, images[:1].expand(fewest - len(images), -1, -1, -1)])

    def bare_logits(self, images: Tensor) -> Tensor:
        """One call of the module, in whatever mode it is in."""
        with Squashes() if self.form == "squashed" else nullcontext() as squashes:
            scores = self._scores(images)
        return to_logits(squashes.before.reshape_as(scores) if squashes else scores, self.form)

    def _scores(self, images: Tensor) -> Tensor:
        output = self.module(self.normalised(images).to(self._input_type()))
        # `len` would fix the batch size of an exported graph.
        return find_scores(output, images.shape[0])

    def _input_type(self) -> torch.dtype:
        return self._weight().dtype

    def normalised(self, images: Tensor) -> Tensor:
        """What the module is given. Always a copy, since it may work on its input in place."""
        if self.model.takes is not None:
            images = resampled(images, self.model.takes)
        if self.model.mean is None and self.model.std is None:
            return images.clone()
        mean, std = (
            images.new_tensor(values).view(-1, 1, 1)
            for values in (self.model.mean or (0.0,), self.model.std or (1.0,))
        )
        return (images - mean) / std

    def _weight(self) -> Tensor:
        tensors = chain(self.module.parameters(), self.module.buffers())
        return next((t for t in tensors if t.is_floating_point()), torch.empty(0))

    @contextmanager
    def _borrowed(self) -> Iterator[None]:
        # Flags are set one by one: `train()` would overwrite a mix of modes on the way back.
        with running:
            training = [module for module in self.module.modules() if module.training]
            try:
                for module in training:
                    module.training = False
                yield
            finally:
                for module in training:
                    module.training = True

    def seeded(self, seed: int | None = None) -> AbstractContextManager[None]:
        return seeded(self.seed if seed is None else seed, self.device)


def agree(first: Tensor, second: Tensor, tolerance: float) -> bool:
    """Whether two answers differ by at most this share of the first's largest entry."""
    return not bool(((first - second).abs() > tolerance * first.abs().max()).any())
