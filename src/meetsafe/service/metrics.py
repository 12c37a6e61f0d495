"""The service's Prometheus metrics."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import product
from typing import Any

from fastapi import HTTPException
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from meetsafe.guard.drift import Drift
from meetsafe.guard.scorer import Scorer
from meetsafe.guard.verdict import Row
from meetsafe.service.schema import Counts, Stream

OUTCOMES = ("passed", "flagged", "error")
BATCH_BUCKETS = (1, 2, 4, 8, 16, 32, 64, 128, 256)


class Metrics:
    def __init__(self, scorer: Scorer, drift: Drift, open_requests: Callable[[], float]) -> None:
        self._drift, self.registry = drift, CollectorRegistry()
        ProcessCollector(registry=self.registry)

        def metric(kind: Any, name: str, text: str, *labels: str, **more: Any) -> Any:
            return kind(name, text, labels, namespace="meetsafe", registry=self.registry, **more)

        self.requests = metric(Counter, "requests", "Scan requests, by HTTP status.", "status")
        self._seconds = metric(Histogram, "request_seconds", "Time to answer a scan request.")
        self._outcomes: dict[Stream, Counter] = {
            "stills": metric(Counter, "images", "Still images and errors, by outcome.", "outcome"),
            "animations": metric(Counter, "animations", "Animations, by outcome.", "outcome"),
            "trials": metric(Counter, "trial_images", "Trial images, by outcome.", "outcome"),
        }
        self._covered = metric(Counter, "covered_images", "Images that the alarm rate applies to.")
        self._batches = metric(Histogram, "batch_images", "Judged at once.", buckets=BATCH_BUCKETS)
        drifted = metric(Gauge, "drift", "1 while this signal flags far too much.", "signal")
        metric(Gauge, "alarm_rate", "The promised false-alarm rate.").set(scorer.calibration.rate)
        metric(Gauge, "open_requests", "Requests in the queue.").set_function(open_requests)
        for counter, outcome in product(self._outcomes.values(), OUTCOMES):
            counter.labels(outcome)
        for name in scorer.names:
            drifted.labels(name).set_function(partial(self._has_drifted, name))

    def _has_drifted(self, signal: str) -> bool:
        return (notice := self._drift.notice) is not None and notice.signal == signal

    @contextmanager
    def request(self) -> Iterator[None]:
        """Time a scan request, and count it if it ends in an exception."""
        try:
            with self._seconds.time():
                yield
        except Exception as error:
            self.requests.labels(
                error.status_code if isinstance(error, HTTPException) else 500
            ).inc()
            raise

    def batch(self, rows: list[Row]) -> None:
        self._batches.observe(len(rows))

    def images(self, stream: Stream, counts: Counts) -> None:
        amounts = counts.images - counts.flagged, counts.flagged, counts.errors
        for outcome, amount in zip(OUTCOMES, amounts, strict=True):
            self._outcomes[stream].labels(outcome).inc(amount)
        if stream == "stills":
            self._covered.inc(counts.covered)
