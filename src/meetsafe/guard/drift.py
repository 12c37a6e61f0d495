"""Noticing when far more images are flagged than the alarm rate promises."""

import math
from collections import Counter, deque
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
# A notice is cleared after this many images in a row with no window over its limit.
CLEAR_AFTER = 256


@dataclass(frozen=True)
class Notice:
    """A report that `flagged` of the last `window` images were flagged, mostly by `signal`."""

    flagged: int
    window: int
    rate: float
    signal: str

    def __str__(self) -> str:
        return (
            f"drift: {self.flagged:,} of {self.window:,} images in a row were flagged, where about "
            f"{self.rate * self.window:,.1f} are expected, most often by the signal "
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
    """

    def __init__(self, calibration: Calibration) -> None:
        self._rate, self._held_out = calibration.rate, len(calibration.scores)
        self._ranks = alarm_ranks(self._rate, self._held_out)
        self._signals: deque[str | None] = deque(maxlen=max(WINDOWS))
        # Entry n, modulo the length, is the number of flags among the first n images.
        self._totals = [0] * (max(WINDOWS) + 1)
        self._drifted: set[int] = set()
        self._seen = self._since_drift = 0
        self.notice: Notice | None = None

    def see(self, fired: str | None) -> Notice | None:
        """Count an image by the signal that flagged it, if any. Return a notice if drift begins."""
        total = self._total(self._seen) + (fired is not None)
        self._seen += 1
        self._totals[self._seen % len(self._totals)] = total
        self._signals.append(fired)
        for window in WINDOWS:
            if self._seen < window or self._seen % (window // TESTS_PER_WINDOW):
                break
            (self._drifted.add if self._has_drifted(window) else self._drifted.discard)(window)
        self._since_drift = 0 if self._drifted else self._since_drift + 1
        if self._since_drift > CLEAR_AFTER:
            self.notice = None
        elif self._drifted and self.notice is None:
            window = min(self._drifted)
            blamed = Counter(filter(None, islice(reversed(self._signals), window)))
            self.notice = Notice(blamed.total(), window, self._rate, blamed.most_common(1)[0][0])
            return self.notice
        return None

    def _total(self, images: int) -> int:
        return self._totals[images % len(self._totals)]

    def _has_drifted(self, window: int) -> bool:
        flags = self._total(self._seen) - self._total(self._seen - window)
        if flags < LEAST_RATIO * self._rate * window:
            return False
        tests = 1 if self._seen == window else math.ceil(HORIZON * TESTS_PER_WINDOW / window)
        risk = RISK / len(WINDOWS) / 2 / tests
        return flags >= fewest_suspicious(window, self._ranks, self._held_out, risk)
