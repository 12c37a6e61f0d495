"""Sending an attack's result through JPEG or a resize before the model receives it."""

import io
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import torch
from PIL import Image
from torch import Tensor

from meetsafe.attacks.base import Attack
from meetsafe.attacks.objective import Response
from meetsafe.attacks.task import Task
from meetsafe.data.geometry import Geometry, check_pixel_count, to_float, to_picture, to_pixels
from meetsafe.ops.resampling import resampled
from meetsafe.ops.squeezers import reduce_bits, to_bytes


class Channel(ABC):
    """What happens to an image between the attacker and the model."""

    def attacked(self, task: Task) -> Task:
        """Return the task as the attacker sees it."""
        return task

    @abstractmethod
    def received(self, sent: Tensor, geometry: Geometry) -> Tensor:
        """Return the 8-bit images that a model of this geometry gets."""


@dataclass(frozen=True)
class Jpeg(Channel):
    """The image is saved as a JPEG file, with Pillow's other defaults."""

    quality: int

    def __post_init__(self) -> None:
        if not 1 <= self.quality <= 100:
            raise ValueError(f"a JPEG quality must be between 1 and 100, not {self.quality}")

    def received(self, sent: Tensor, geometry: Geometry) -> Tensor:
        if geometry.channels not in {1, 3}:
            raise ValueError("only grey and RGB images can be saved as JPEG; use another channel")
        return to_float(torch.stack([self._reread(image) for image in sent.cpu()])).to(sent.device)

    def _reread(self, image: Tensor) -> Tensor:
        to_picture(image).save(file := io.BytesIO(), "jpeg", quality=self.quality)
        return to_pixels(Image.open(file))


@dataclass(frozen=True)
class Resize(Channel):
    """Each side grows by `pixels`, so the model's own resize and crop must then be applied."""

    pixels: int

    def received(self, sent: Tensor, geometry: Geometry) -> Tensor:
        height, width = geometry.height + self.pixels, geometry.width + self.pixels
        if min(height, width) < 1:
            raise ValueError(f"resize:{self.pixels} leaves nothing of the image; shrink it by less")
        check_pixel_count(width, height)
        resized = to_bytes(resampled(sent, (geometry.channels, height, width))).cpu()
        return torch.stack([geometry.conform(image) for image in resized]).to(sent.device)


@dataclass(frozen=True)
class OtherSize(Channel):
    """The attack is made at a shorter side of `side`, through a resize to the model's size."""

    side: int

    def __post_init__(self) -> None:
        if self.side < 1:
            raise ValueError(f"a size must be at least 1 pixel, not {self.side}")

    def attacked(self, task: Task) -> Task:
        channels, *sides = task.clean.shape[1:]
        height, width = (round(side * self.side / min(sides)) for side in sides)
        check_pixel_count(width, height)
        clean = reduce_bits(resampled(task.clean, (channels, height, width)))
        return replace(_ResizingTask(**vars(task)), clean=clean)

    def received(self, sent: Tensor, geometry: Geometry) -> Tensor:
        return reduce_bits(resampled(sent, geometry.shape))


class _ResizingTask(Task):
    def respond(self, images: Tensor) -> Response:
        return super().respond(resampled(images, self.objective.classifier.geometry.shape))

    def class_scores(self, images: Tensor) -> Tensor:
        return super().class_scores(resampled(images, self.objective.classifier.geometry.shape))


CHANNELS: dict[str, Callable[[int], Channel]] = {"jpeg": Jpeg, "resize": Resize, "size": OtherSize}


@dataclass(frozen=True)
class Through(Attack):
    """An attack whose result passes through a channel.

    The budget and the result's `distance` apply to the image that is sent. The result's `images`
    and `success` are those that the model receives. `text` is the channel as users write it.
    """

    attack: Attack
    channel: Channel
    text: str

    def __post_init__(self) -> None:
        for name in ("norms", "needs_budget", "needs_colour", "needs_gradients"):
            object.__setattr__(self, name, getattr(self.attack, name))

    def prepared(self, tasks: Iterable[Task]) -> Attack:
        return replace(self, attack=self.attack.prepared(map(self.channel.attacked, tasks)))

    def search(self, task: Task) -> Tensor:
        return self.attack.search(task)

    def as_searched(self, task: Task) -> Task:
        return self.channel.attacked(super().as_searched(task))

    def received(self, sent: Tensor, task: Task) -> Tensor:
        return self.channel.received(sent, task.objective.classifier.geometry)


def through(attack: Attack, channel: str) -> Attack:
    """Send an attack's result through a channel, and judge what the model then receives.

    Args:
        attack: Any attack.
        channel: "jpeg:75" saves the result as JPEG at that quality. "resize:1" makes each side
            that many pixels longer, or shorter if negative. "size:320" makes the attack on the
            image resized to that shorter side, and then resizes it to the model's size.

    Returns:
        An attack that needs the same budget as the given one.

    Raises:
        ValueError: If the channel has none of these forms, or its number is out of range.
    """
    parts = re.fullmatch(r"([a-z]+):([+-]?\d+)", str(channel).lower())
    if parts is None or parts[1] not in CHANNELS:
        raise ValueError(f"channel must be like jpeg:75, resize:1 or size:320, not {channel!r}")
    return Through(attack, CHANNELS[parts[1]](int(parts[2])), parts[0])
