"""What the service has judged: its history and its drift, as `/v1/traffic` reports them."""

import heapq
import logging
from collections import defaultdict
from time import time

from meetsafe.guard.drift import Drift
from meetsafe.guard.scorer import Scorer
from meetsafe.guard.verdict import Row
from meetsafe.service import schema
from meetsafe.service.history import PERIODS, History, Tally
from meetsafe.service.limits import Limits

log = logging.getLogger("meetsafe")


class Traffic:
    """Counts still images, animations and trials apart. Only the event loop may use it.

    The alarm rate holds for a frame and not for an animation, so only still images can raise drift.
    """

    def __init__(self, scorer: Scorer, limits: Limits) -> None:
        self._scorer, self._limits = scorer, limits
        self.drift = Drift(scorer.calibration, scorer.harmless)
        self._histories = defaultdict[schema.Stream, History](History)
        self._started = self._drift_began = time()
        self._drift_ended: float | None = None
        self._last_image: float | None = None

    def record(self, rows: list[Row], *, trial: bool) -> dict[schema.Stream, schema.Counts]:
        """Count the rows of one request, and return their counts."""
        now, tallies = time(), defaultdict[schema.Stream, Tally](Tally)
        for row in rows:
            stream: schema.Stream = (
                "trials" if trial else "animations" if "frames" in row else "stills"
            )
            tallies[stream].count(row)
            if stream == "stills" and "error" not in row:
                self._watch(row, now)
                tallies[stream].drift |= self.drift.active
        if not trial:
            self._last_image = now
        for stream, tally in tallies.items():
            self._histories[stream].add(tally, now)
        return {stream: self._counts(tally) for stream, tally in tallies.items()}

    def report(self, period: schema.Period, *, breakdown: bool) -> schema.Traffic:
        """Describe a period. From the breakdown, a client could read its own image's signal."""
        now = time()
        steps = self._histories["stills"].steps(period, now)
        total = Tally.sum(steps.values())
        return schema.Traffic(
            started=self._started,
            last_image=self._last_image,
            alarm_rate=self._scorer.calibration.rate,
            harmless_only=bool(self._scorer.harmless),
            drift=self._drift_notice(),
            drift_ended=self._drift_ended,
            total=self._counts(total),
            animations=self._total("animations", period, now),
            trials=self._total("trials", period, now),
            step_seconds=PERIODS[period][0],
            timeline=[
                schema.Step(start=start, drift=tally.drift, **dict(self._counts(tally)))
                for start, tally in steps.items()
            ],
            breakdown=self._breakdown(total) if breakdown else schema.WITHHELD,
            max_body=self._limits.body,
        )

    def _watch(self, row: Row, now: float) -> None:
        if change := self.drift.see(row["signal"], row["label"]):
            log.warning("%s", change)
            if self.drift.active:
                self._drift_began = now
            else:
                self._drift_ended = now

    def _drift_notice(self) -> schema.DriftNotice | None:
        if (notice := self.drift.notice) is None:
            return None
        return schema.DriftNotice(**vars(notice), began=self._drift_began)

    def _total(self, stream: schema.Stream, period: schema.Period, now: float) -> schema.Counts:
        return self._counts(Tally.sum(self._histories[stream].steps(period, now).values()))

    def _counts(self, tally: Tally) -> schema.Counts:
        return schema.Counts(
            images=tally.images.total(),
            covered=sum(n for label, n in tally.images.items() if self.drift.covers(label)),
            flagged=tally.flags.total(),
            errors=tally.errors,
        )

    def _breakdown(self, tally: Tally) -> schema.Breakdown:
        classes, images, flags = self._scorer.classifier.classes, tally.images, tally.flags
        labels = heapq.nlargest(schema.MOST_CLASSES, images, lambda n: (flags[n], images[n]))
        return schema.Breakdown(
            signals=[
                schema.SignalCount(signal=s, flagged=n) for s, n in tally.signals.most_common()
            ],
            classes=[
                schema.ClassCount(
                    label=label,
                    class_name=classes.name(label) if classes.names else None,
                    images=images[label],
                    flagged=flags[label],
                )
                for label in labels
            ],
            more_classes=len(images) - len(labels),
            harmless=list(self._scorer.harmless),
        )
