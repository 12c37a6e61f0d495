"""What the service has seen: Prometheus metrics, and drift."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from meetsafe.guard.core import Guard, judge_of
from meetsafe.guard.drift import Drift
from meetsafe.guard.verdict import Row

OUTCOMES = ("passed", "flagged", "error")
BATCH_BUCKETS = (1, 2, 4, 8, 16, 32, 64, 128, 256)

log = logging.getLogger("meetsafe")


class Monitor:
    def __init__(self, guard: Guard, open_requests: Callable[[], float]) -> None:
        scorer = judge_of(guard).scorer
        self.drift, self.registry = Drift(scorer.calibration), CollectorRegistry()
        ProcessCollector(registry=self.registry)

        def metric(kind: Any, name: str, text: str, *labels: str, **more: Any) -> Any:
            return kind(name, text, labels, namespace="meetsafe", registry=self.registry, **more)

        self.requests = metric(Counter, "requests", "Scan requests, by HTTP status.", "status")
        self.seconds = metric(Histogram, "request_seconds", "Time to answer a scan request.")
        self._images = metric(Counter, "images", "Images, by outcome.", "outcome")
        self._batches = metric(Histogram, "batch_images", "Judged at once.", buckets=BATCH_BUCKETS)
        drifted = metric(Gauge, "drift", "1 while this signal flags far too much.", "signal")
        metric(Gauge, "alarm_rate", "The promised false-alarm rate.").set(guard.alarm_rate)
        metric(Gauge, "open_requests", "Requests in the queue.").set_function(open_requests)
        for outcome in OUTCOMES:
            self._images.labels(outcome)
        for name in scorer.names:
            drifted.labels(name).set_function(partial(self._has_drifted, name))

    def _has_drifted(self, signal: str) -> bool:
        return self.drift.notice is not None and self.drift.notice.signal == signal

    def judged(self, rows: list[Row]) -> None:
        self._batches.observe(len(rows))
        for row in rows:
            self._images.labels("error" if "error" in row else OUTCOMES[row["flagged"]]).inc()
            if "error" not in row and (notice := self.drift.see(row["signal"])):
                log.warning("%s", notice)
