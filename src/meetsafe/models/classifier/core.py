"""The user's module as a function from pixels in [0, 1] to logits and features."""

import math
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from meetsafe.bayes.noise import shared_noise
from meetsafe.bayes.sampling import repeated
from meetsafe.data.geometry import Geometry
from meetsafe.data.images import ImageSet
from meetsafe.data.labels import Classes
from meetsafe.data.sources import Source
from meetsafe.models.classifier.description import Description
from meetsafe.models.classifier.execution import EXACT, Execution, TunedCopy
from meetsafe.models.classifier.layers import LOGITS, Layer, unknown_layer, watching
from meetsafe.models.classifier.modes import eval_mode, running
from meetsafe.models.classifier.outputs import SoftmaxRecorder, find_scores, to_logits
from meetsafe.models.classifier.tuning import fastest_copy
from meetsafe.models.model import ANY_BATCH, Model
from meetsafe.ops.devices import working_device
from meetsafe.ops.layout import channels_last
from meetsafe.support.feedback import progress
from meetsafe.support.randomness import seeded

NOT_FINITE = "the model's output for it is NaN or infinite"

PROBE_IMAGES = 3
MAX_BATCH = 256
# Pixel values in a batch. On a CPU, larger batches fall out of the cache and run slower.
CPU_BATCH_VALUES, GPU_BATCH_VALUES = 400_000, 10_000_000
# How many passes of a random model are averaged for a verdict, and for a step of a search.
DRAWS, SEARCH_DRAWS = 8, 5


@dataclass(frozen=True)
class Trace:
    """The result of one pass through the model.

    Attributes:
        logits: The logits, shaped (N, classes).
        label: The class to judge. It is the predicted one, unless an attack aims at another.
        features: The layers that were asked for, each shaped (N, channels, positions).
        views: For each signal, the logits of its extra views if they shared this pass.
    """

    logits: Tensor
    label: Tensor
    features: dict[str, Tensor] = field(default_factory=dict)
    views: dict[object, Sequence[Tensor]] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Classifier:
    """A model as an immutable function: `classifier(images)` gives float32 logits.

    The module runs in eval mode, on its own device and in its own precision, and is left as it
    was found. If it is random in eval mode, its softmax is averaged over several passes. Those
    passes are the same for an image in any batch.
    """

    model: Model
    geometry: Geometry
    seed: int = 0
    given_batch_size: int | None = None
    description: Description = field(default_factory=Description)
    execution: Execution = EXACT
    copy: TunedCopy | None = None

    @property
    def module(self) -> nn.Module:
        """The user's own module, even if a tuned copy is what runs."""
        return self.model.module

    @property
    def module_device(self) -> torch.device:
        return _first_weight(self.module).device

    @property
    def device(self) -> torch.device:
        """Where images and results are kept: on the module's device, or for MPS on the CPU."""
        return working_device(self.module_device)

    @property
    def classes(self) -> Classes:
        count, names = max(2, self.description.outputs), self.model.class_names
        return Classes(count, names if len(names or ()) == count else None)

    @property
    def batch_size(self) -> int:
        values = CPU_BATCH_VALUES if self.module_device.type == "cpu" else GPU_BATCH_VALUES
        usual = min(MAX_BATCH, max(8, values // math.prod(self.geometry.shape)))
        return self.given_batch_size or usual

    @cached_property
    def has_gradients(self) -> bool:
        """Whether gradients reach the images at all. They may still be zero or misleading."""
        with torch.inference_mode(False), torch.enable_grad():
            leaf = self.probe()[:1].clone().requires_grad_()
            try:
                torch.autograd.grad(self.run_with(EXACT)(leaf).sum(), leaf)
            except RuntimeError as error:
                # On a CPU, PyTorch reports a lack of memory as a plain RuntimeError.
                if isinstance(error, torch.OutOfMemoryError) or "allocate memory" in str(error):
                    raise
                return False
        return True

    def run_with(self, execution: Execution) -> Self:
        """Change how the model is run. A tuned copy is made when it is first needed.

        Args:
            execution: Whether to use a tuned copy or low precision, and which random draws.

        Returns:
            A classifier of the same model.
        """
        if execution is self.execution:
            return self
        key = self.module, execution.low_precision
        if execution.tuned and key not in execution.copies:
            execution.copies[key] = fastest_copy(self.run_with(EXACT), execution)
        copy = execution.copies[key] if execution.tuned else None
        return replace(self, execution=execution, copy=copy)

    def images(self, source: Source) -> ImageSet:
        """Read a source in batches of this classifier's size and shape."""
        return ImageSet.of(source, self.geometry, self.batch_size)

    def probe(self) -> Tensor:
        """Return a few smooth images that are the same on every machine and in every release."""
        channels, height, width = self.geometry.shape
        steps = torch.arange(PROBE_IMAGES * channels * 25, dtype=torch.float64)
        coarse = (steps.square().sin() + 1).view(PROBE_IMAGES, channels, 5, 5) / 2
        return F.interpolate(coarse, (height, width), mode="bilinear").float().to(self.device)

    def __call__(self, images: Tensor) -> Tensor:
        return self.trace(images).logits

    @torch.no_grad()
    def predict(self, images: ImageSet) -> Tensor:
        """Return each image's class. The entry for an unreadable image means nothing."""
        labels = []
        with progress("Classifying", len(images)) as advance:
            for batch in images.batches():
                labels.append(self.trace(batch.pixels).label.cpu())
                advance(len(batch.rows))
        return torch.cat(labels)

    def trace(self, images: Tensor, layers: Collection[str] = ()) -> Trace:
        """Run the model, and keep the outputs of some layers.

        Args:
            images: Floats in [0, 1], shaped (N, C, H, W).
            layers: The names of the layers to keep.

        Returns:
            The logits, the predicted classes and the layers' outputs.

        Raises:
            ValueError: The model has no layer of one of these names.
        """
        known = self.description.layers
        for name in set(layers) - {LOGITS} - known.keys():
            raise unknown_layer(name, known, self.description.blocks)
        taps = {name: known[name] for name in layers if name != LOGITS}
        device = self.device
        with running if self.copy else eval_mode(self.module):
            parts = [self._averaged(part, taps) for part in self._split(images.to(device))]
        outputs = parts[0]
        if len(parts) > 1:
            outputs = {name: torch.cat([part[name] for part in parts]) for name in outputs}
        logits = outputs[LOGITS][..., 0].to(device)
        return Trace(logits, logits.argmax(1), {name: outputs[name].to(device) for name in layers})

    def forward(self, images: Tensor) -> Tensor:
        """Call the module once, in whatever mode it is in, and return its logits."""
        form = self.description.form
        with SoftmaxRecorder() if form == "squashed" else nullcontext() as recorder:
            output = self.raw_output(images)
        # `len` would fix the batch size of an exported graph.
        scores = find_scores(output, images.shape[0], self.description.place)
        return to_logits(recorder.before.reshape_as(scores) if recorder else scores, form)

    def raw_output(self, images: Tensor) -> Any:
        """Call the module once, and return whatever it returns."""
        inputs, module = self.model.normalised(images), (self.copy or self.model).module
        if self.copy or self.execution.channels_last:
            inputs = channels_last(inputs)
        if self.copy and self.copy.bfloat16:
            # The first layer casts the input, after any normalising that the module does itself.
            with torch.autocast(inputs.device.type, torch.bfloat16):
                return module(inputs)
        weight = _first_weight(module)
        return module(inputs.to(weight.device, weight.dtype))

    @property
    def _repeats_draws(self) -> bool:
        return not (self.copy or self.execution.fresh_draws)

    def _split(self, images: Tensor) -> Sequence[Tensor]:
        if torch.compiler.is_exporting():
            return [images]
        found = self.description
        alone = found.batch_dependent and (self._repeats_draws or not found.is_random)
        most = min(self.model.batch_limits[1], self.given_batch_size or ANY_BATCH)
        return list(images.split(1 if alone else most))

    def fixed_draws(self) -> AbstractContextManager[object]:
        """Make the random numbers of the passes within follow from the seed or the generator."""
        stack, generator = ExitStack(), self.execution.generator
        stack.enter_context(seeded(self.seed, self.module_device))
        shared = torch.default_generator if generator is None else generator.clone_state()
        stack.enter_context(shared_noise(shared))
        return stack

    def _averaged(self, images: Tensor, taps: dict[str, Layer]) -> dict[str, Tensor]:
        if self.execution.generator is not None:
            with self.fixed_draws():
                return self._pass(images, taps)
        if not self.description.is_random:
            return self._pass(images, taps)
        passes, draws = [], SEARCH_DRAWS if self.copy else DRAWS

        def run() -> Tensor:
            passes.append(self._pass(images, taps))
            return passes[-1][LOGITS][..., 0]

        with self.fixed_draws() if self._repeats_draws else nullcontext():
            logits = repeated((self.copy or self.model).module, run, draws)
        # These are logits whose softmax is the mean softmax, at the passes' own level.
        level = logits.logsumexp(2, keepdim=True)
        mean = (logits - level).logsumexp(0) - math.log(draws) + level.mean(0)
        features = {name: torch.stack([each[name] for each in passes]).mean(0) for name in taps}
        return features | {LOGITS: mean[..., None]}

    def _pass(self, images: Tensor, taps: dict[str, Layer]) -> dict[str, Tensor]:
        outputs = {}

        def seen(path: str, call: int, inputs: Any, output: Tensor) -> None:
            for name, layer in taps.items():
                if (layer.path, layer.call) == (path, call):
                    outputs[name] = layer.arranged(inputs[0] if layer.is_input else output)

        with watching((self.copy or self.model).module, {t.path for t in taps.values()}, seen):
            outputs[LOGITS] = self.forward(self.model.one_batch(images))[..., None]
        return {name: output[: images.shape[0]] for name, output in outputs.items()}


def _first_weight(module: nn.Module) -> Tensor:
    tensors = chain(module.parameters(), module.buffers())
    return next((t for t in tensors if t.is_floating_point()), torch.empty(0))
