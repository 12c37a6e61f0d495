"""Choosing a backbone and its input size from the time, and preparing it for fine-tuning."""

import copy
import math
import time
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from meetsafe.data.geometry import Geometry
from meetsafe.data.images import ImageSet
from meetsafe.models.architectures import Blueprint
from meetsafe.models.backbones import AUTO, TO_HARDEN, is_photo, pretrained
from meetsafe.models.fine_tuned import PREFIX, FineTuned, headless
from meetsafe.models.model import Model
from meetsafe.sentinels.hardening.fine_tuning import BackboneTrainer, batch_size, working_copy
from meetsafe.sentinels.hardening.job import Hardening
from meetsafe.sentinels.hardening.soft_labels import as_targets
from meetsafe.sentinels.hardening.trainer import Lesson
from meetsafe.support.feedback import first_line, progress
from meetsafe.team import ALONE, Team

# Input sizes are counted in patches a side. A network with no patches is given some of this size.
PHOTO_GRIDS, SMALL_GRIDS, USUAL_PATCH = (6, 7, 8, 9, 10, 12, 14, 16), (4, 5, 6, 8), 16
# The features that training keeps to are taken with this many more patches, where they are better.
EXTRA_PATCHES = 3
# The smallest input wants this many training images, or each image this many times. A larger one
# wants more, in proportion to its pixels.
ENOUGH_IMAGES, ENOUGH_EPOCHS = 120_000, 4
# A larger backbone is taken only if the smaller could afford its largest size this many times over.
STEP_UP = 2
# Images that could not be shown this often are not worth labelling.
FEWEST_EPOCHS, FEWEST_IMAGES = 3, 320
# Beyond this many epochs a network mostly memorises, so spare time goes into a longer attack.
MOST_EPOCHS, MOST_STEPS = 8, 4
HEAD_IMAGES, HEAD_PENALTY = 4000, 2e-4


@dataclass(frozen=True)
class Plan:
    """A backbone, its input size, and how many training images the time allows at that size."""

    backbone: Model
    size: tuple[int, int]
    affordable: float

    @classmethod
    def of(
        cls, job: Hardening, lesson: Lesson, images: ImageSet, device: torch.device, team: Team
    ) -> Self:
        """Time a step, and return the largest backbone and size that can see enough images."""
        enough = min(ENOUGH_IMAGES, ENOUGH_EPOCHS * len(images))
        for name in TO_HARDEN if job.backbone == AUTO else [job.backbone]:
            backbone = _timm_model(str(name), device)
            sizes = [job.size] if job.size else _sizes(backbone, images.geometry)
            timed = cls(backbone, sizes[0], 0)
            speed = team.size * timed._speed(lesson, images.geometry)
            seconds = lesson.deadline - time.monotonic()
            pixels = team.gather(speed * seconds * math.prod(timed.size))[0]
            plans = [cls(backbone, size, pixels / math.prod(size)) for size in sizes]
            wanted = [enough * math.prod(size) / math.prod(sizes[0]) for size in sizes]
            # The larger backbone is a second download and slows the guard, so it needs a GPU.
            if device.type == "cpu" or plans[-1].affordable < STEP_UP * wanted[-1]:
                break
        paid = (plan for plan, least in zip(plans, wanted, strict=True) if plan.affordable >= least)
        return [plans[0], *paid][-1]

    @property
    def most_images(self) -> int:
        return max(FEWEST_IMAGES, int(self.affordable / FEWEST_EPOCHS))

    def attack_steps(self, images: int) -> int:
        """Return how long an attack the time allows. A step costs 2 passes, and learning 3."""
        passes = 5 * self.affordable / (MOST_EPOCHS * images)
        return int(min(MOST_STEPS, max(1, (passes - 3) // 2)))

    def model(self, channels: int, classes: int) -> Model:
        """Return the backbone under an untrained head."""
        source: Any = self.backbone.module
        architecture = source.pretrained_cfg["architecture"]
        blueprint = Blueprint(PREFIX + architecture, 1.0, channels, classes, size=self.size)
        try:
            network = FineTuned(blueprint)
            network.body.load_state_dict(headless(copy.deepcopy(source), self.size).state_dict())
            for buffer, name in ((network.mean, "mean"), (network.std, "std")):
                buffer[:, 0, 0] = torch.tensor(source.pretrained_cfg[name])
        except (RuntimeError, AssertionError) as error:
            raise ValueError(
                f"the backbone cannot be built as timm's {architecture} for images of "
                f"{self.size[0]}x{self.size[1]}: {first_line(error)}"
            ) from error
        return Model(network.to(next(source.parameters()).device).eval(), blueprint=blueprint)

    @torch.no_grad()
    def features(self, images: ImageSet, team: Team) -> Tensor:
        """Return what the backbone makes of each image."""
        height, width = (side + EXTRA_PATCHES * _patch(self.backbone) for side in self.size)
        larger: Any = replace(self, size=(height, width)).model(images.geometry.channels, 1).module
        network, parts, found = working_copy(larger), images.split(), []

        def of(part: ImageSet) -> Tensor:
            return network.features(next(iter(part)).to(network.mean.device)).half().cpu()

        with progress("Running the backbone", len(images)) as advance:
            for first in range(0, len(parts), team.size):
                found.append(torch.cat(team.share(of, parts[first : first + team.size])))
                advance(len(found[-1]))
        return torch.cat(found)

    def _speed(self, lesson: Lesson, geometry: Geometry) -> float:
        network: Any = self.model(geometry.channels, lesson.classes).module
        device, features = network.mean.device, torch.randn(2, network.head.in_features)
        blank = replace(lesson, labels=torch.ones(2, 1, 2), features=features)
        blank = replace(blank, adversary=replace(lesson.adversary, harmless=()))
        images = torch.rand(batch_size(geometry), geometry.channels, *self.size, device=device)
        rows = torch.arange(len(images), device=device) % 2
        return BackboneTrainer(network, blank, ALONE).images_a_second(images, rows)


@torch.enable_grad()
def fit_head(network: FineTuned, lesson: Lesson) -> None:
    """Start the head as a logistic regression, so that its first gradients spoil no features."""
    features = lesson.features[:HEAD_IMAGES].float()
    targets = as_targets(lesson.labels[:HEAD_IMAGES], lesson.classes)
    centre = features.mean(0)
    scale = (features - centre).norm(dim=1).mean().clamp(min=1e-6)
    weight = torch.zeros(lesson.classes, len(centre), requires_grad=True)
    bias = torch.zeros(lesson.classes, requires_grad=True)
    optimiser = torch.optim.LBFGS([weight, bias], max_iter=50, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        logits = F.linear((features - centre) / scale, weight, bias)
        value = F.cross_entropy(logits, targets) + HEAD_PENALTY / 2 * weight.square().sum()
        value.backward()
        return value

    optimiser.step(loss)
    network.head.load_state_dict({"weight": weight / scale, "bias": bias - weight @ centre / scale})


def _timm_model(name: str, device: torch.device) -> Model:
    model = pretrained(name, device)
    if "architecture" not in getattr(model.module, "pretrained_cfg", {}):
        raise ValueError(f"harden takes a timm backbone, as timm:NAME or a folder, not {name}")
    return model


def _patch(backbone: Model) -> int:
    """Return the side of the backbone's patches, unless it has none or pools them further."""
    side = max(getattr(getattr(backbone.module, "patch_embed", None), "patch_size", [0]))
    return int(side) if side >= USUAL_PATCH / 2 else USUAL_PATCH


def _sizes(backbone: Model, geometry: Geometry) -> list[tuple[int, int]]:
    """List the sizes worth trying, in the images' own proportions. No photo is enlarged."""
    patch, stretch = _patch(backbone), math.sqrt(geometry.height / geometry.width)
    first, *others = (
        (patch * max(1, round(grid * stretch)), patch * max(1, round(grid / stretch)))
        for grid in (PHOTO_GRIDS if is_photo(geometry) else SMALL_GRIDS)
    )
    return [first, *(s for s in others if s[0] <= geometry.height or not is_photo(geometry))]
