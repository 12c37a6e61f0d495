"""Noticing when far more images are flagged than the alarm rate promises."""

import math
from collections import Counter, deque
from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice

import torch

from meetsafe.guard.calibration import Calibration
from meetsafe.ops.conformal import alarm_ranks

# RISK is the probability of a false notice in a stream of HORIZON clean images.
RISK, HORIZON = 0.01, 100_000
WINDOWS = tuple(2**power for power in range(3, 17))
TESTS_PER_WINDOW = 4
# A notice needs at least this many times the expected flags, however significant fewer would be.
LEAST_RATIO = 2
# A notice rests on the latest images: SPAN_RATIO times as many as raised it, and at least
# LEAST_SPAN. With fewer, chance would often end a mild drift that is still going on.
SPAN_RATIO, LEAST_SPAN = 4, 256
# The signal behind a drift is found again after this many images. If it were after each one, a
# client of the service could read which signal its own image fired.
BLAME_EVERY = 128
FIRST_TEST_RISK = RISK / len(WINDOWS) / 2


@dataclass(frozen=True)
class Notice:
    """A report that `flagged` of the last `window` images were flagged.

    Attributes:
        flagged: The number of flags.
        window: The number of images.
        rate: The promised false-alarm rate.
        signal: The signal behind most of the flags, or None if the drift has ended.
        position: How many images had been checked in all.
        harmless_only: Whether `window` counts only images with a harmless label.
    """

    flagged: int
    window: int
    rate: float
    signal: str | None
    position: int
    harmless_only: bool

    def __str__(self) -> str:
        images = "images with a harmless label" if self.harmless_only else "images"
        counts = (
            f"{self.flagged:,} of the last {self.window:,} {images} were flagged, where about "
            f"{self.rate * self.window:,.1f} are expected"
        )
        if self.signal is None:
            return f"the drift has ended: at image {self.position:,}, {counts}"
        return (
            f"drift: at image {self.position:,}, {counts}, most often by the signal "
            f"{self.signal!r}. Either their source has changed or they are attacked. Run "
            "`meetsafe recalibrate` only on images that you know to be clean"
        )


@lru_cache
def fewest_suspicious(window: int, ranks: int, held_out: int, risk: float) -> int:
    """Return the lowest count of flags that clean images reach with probability at most `risk`.

    Their p-values share one calibration set, so the count is beta-binomial.
    """
    flags = torch.arange(window + 1, dtype=torch.float64)
    passes, others = window - flags, held_out + 1 - ranks
    weights = (flags + ranks).lgamma() + (passes + others).lgamma()
    chances = (weights - (flags + 1).lgamma() - (passes + 1).lgamma()).softmax(0)
    return int((chances.flip(0).cumsum(0) > risk).sum())


class Drift:
    """Tests the number of flags in sliding windows of many sizes, in constant memory.

    The risk of a false notice is divided equally among the sizes. Half of each part goes to the
    first test, so that short scans are sensitive, and half to the later tests within the horizon.

    Drift ends when the share of flags among the latest images is nearer to the promised rate than
    to the share that raises a notice. All images so far are then forgotten, so that a wider window
    cannot report the same flags again.
    """

    def __init__(self, calibration: Calibration, harmless: Collection[int] = ()) -> None:
        self._rate, self._held_out = calibration.rate, len(calibration.scores)
        self._ranks = alarm_ranks(self._rate, self._held_out)
        self._harmless = frozenset(harmless)
        self._signals: deque[str | None] = deque(maxlen=max(WINDOWS))
        # Entry n, modulo the length, is the number of flags among the first n images.
        self._totals = [0] * (max(WINDOWS) + 1)
        self._position = self._seen = 0
        # During drift, the notice rests on `_window` images, which grows to `_span`. Else it is 0.
        self._window = self._span = 0
        self._blamed, self._blamed_at = "", 0

    @property
    def active(self) -> bool:
        """Whether there is drift now."""
        return self._window > 0

    @property
    def notice(self) -> Notice | None:
        """The drift as it stands after the latest image, if there is any."""
        return self._notice(self._blamed) if self.active else None

    def covers(self, label: int) -> bool:
        """Return whether the promised rate applies to images with this label."""
        return not self._harmless or label in self._harmless

    def see(self, fired: str | None, label: int) -> Notice | None:
        """Count an image by the signal that flagged it. Return a notice if drift begins or ends."""
        self._position += 1
        if not self.covers(label):
            return None
        total = self._total(self._seen) + (fired is not None)
        self._seen += 1
        self._totals[self._seen % len(self._totals)] = total
        self._signals.append(fired)
        return self._follow() if self.active else self._look()

    def _look(self) -> Notice | None:
        for window in WINDOWS:
            if self._seen < window or self._seen % (window // TESTS_PER_WINDOW):
                break
            if self._has_drifted(window):
                self._window = window
                self._span = min(max(SPAN_RATIO * window, LEAST_SPAN), max(WINDOWS))
                self._blame()
                return self.notice
        return None

    def _follow(self) -> Notice | None:
        self._window = min(self._window + 1, self._span)
        raising = self._limit(self._span, FIRST_TEST_RISK) / self._span
        if self._flags(self._window) / self._window > (self._rate + raising) / 2:
            if self._seen - self._blamed_at >= BLAME_EVERY:
                self._blame()
            return None
        ended = self._notice(None)
        self._window = self._seen = 0
        return ended

    def _blame(self) -> None:
        signals = Counter(filter(None, islice(reversed(self._signals), self._window)))
        self._blamed, self._blamed_at = signals.most_common(1)[0][0], self._seen

    def _notice(self, signal: str | None) -> Notice:
        flags, harmless_only = self._flags(self._window), bool(self._harmless)
        return Notice(flags, self._window, self._rate, signal, self._position, harmless_only)

    def _total(self, images: int) -> int:
        return self._totals[images % len(self._totals)]

    def _flags(self, window: int) -> int:
        return self._total(self._seen) - self._total(self._seen - window)

    def _has_drifted(self, window: int) -> bool:
        # Most looks end here, which saves working out the limit.
        if (flags := self._flags(window)) < LEAST_RATIO * self._rate * window:
            return False
        tests = 1 if self._seen == window else math.ceil(HORIZON * TESTS_PER_WINDOW / window)
        return flags >= self._limit(window, FIRST_TEST_RISK / tests)

    def _limit(self, window: int, risk: float) -> float:
        """Return the fewest flags in a window that raise a notice."""
        by_chance = fewest_suspicious(window, self._ranks, self._held_out, risk)
        return max(LEAST_RATIO * self._rate * window, by_chance)
