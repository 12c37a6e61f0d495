"""The settings of a `harden` job."""

import math
import re
from dataclasses import dataclass

from meetsafe.attacks.budget import Budget
from meetsafe.data.geometry import Geometry
from meetsafe.models.backbones import is_photo
from meetsafe.sentinels.robust import checked_smoothing

# For a new network, larger images are shrunk to this many pixels: robust features are coarse.
MAX_PIXELS = 64 * 64
# Colour images of at least this side repay a backbone in a job of at least this many seconds.
SMALLEST_SIDE, LONG_JOB = 32, 1800
SECONDS = {"s": 1, "m": 60, "h": 3600}
DURATION = re.compile(r"(\d+\.?\d*|\.\d+)\s*((?:second|sec|minute|min|hour|hr)s?|[smh])\s*")


def parse_duration(duration: float | str) -> float:
    """Seconds, from a number of them or from text such as 90s, 20m or 1h30m."""
    if isinstance(duration, str):
        text = duration.strip().lower()
        parts = [] if DURATION.sub("", text) else DURATION.findall(text)
        seconds = sum(float(number) * SECONDS[unit[0]] for number, unit in parts)
    else:
        seconds = float(duration)
    if not 0 < seconds < math.inf:
        raise ValueError(f"write the time with its unit, as 90s, 20m or 1h30m; got {duration!r}")
    return seconds


@dataclass(frozen=True)
class Hardening:
    """Training ends after `seconds` or `epochs`, whichever comes first.

    With no `width` or `size`, the time decides it. `smoothing` is the deviation of noise on every
    image. `backbone` is the network to fine-tune, "auto" to let the time decide, or None to start
    from nothing. If some classes are `harmless`, only attacks toward them are trained against.
    """

    budget: Budget
    seconds: float
    epochs: int = 200
    width: float | None = None
    smoothing: float = 0.0
    seed: int = 0
    backbone: str | None = None
    harmless: tuple[int, ...] = ()
    size: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        if not self.budget.bounded or self.budget.eps == 0:
            raise ValueError("hardening needs a budget: give eps, such as 8/255 (linf) or 0.5 (l2)")
        if self.epochs < 1 or not (self.width is None or 0 < self.width < math.inf):
            raise ValueError("epochs and width must be above 0")
        if self.width and self.backbone:
            raise ValueError("a backbone has its own width; give only one of the two")
        if self.size and min(self.size) < 2:
            raise ValueError(f"a sentinel needs images of at least 2x2 pixels, not {self.size}")
        if checked_smoothing(self.smoothing) and self.budget.norm != "l2":
            raise ValueError("smoothing certifies l2 budgets only; give norm l2, or leave it out")


def suits_backbone(job: Hardening, teacher: Geometry) -> bool:
    """Whether a backbone is known to give a better sentinel than random weights would."""
    if job.width or is_photo(teacher):
        return not job.width
    is_like_photo = teacher.channels == 3 and min(teacher.height, teacher.width) >= SMALLEST_SIDE
    # A smoothed sentinel runs 64 times an image, which is too slow with a backbone.
    is_plain_l2 = job.budget.norm == "l2" and not job.smoothing and not job.size
    return is_like_photo and is_plain_l2 and job.seconds >= LONG_JOB


def sentinel_geometry(teacher: Geometry, size: tuple[int, int] | None) -> Geometry:
    """Return the sentinel's input: `size`, or else the model's, shrunk to `MAX_PIXELS`."""
    shrink = min(1.0, math.sqrt(MAX_PIXELS / (teacher.height * teacher.width)))
    height, width = size or (round(teacher.height * shrink), round(teacher.width * shrink))
    if min(height, width) < 2:
        raise ValueError(f"a sentinel needs images of at least 2x2 pixels, not {height}x{width}")
    if (height, width) == teacher.shape[1:]:
        return teacher
    return Geometry(teacher.channels, height, width, depth=teacher.depth, dark=teacher.dark)
