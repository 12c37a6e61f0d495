"""The guard."""

import copy
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from meetsafe.attacks.objective import Backing, ChooseClass, Response
from meetsafe.data.distinct import Distinct
from meetsafe.data.images import Batch, ImageSet
from meetsafe.data.sources import single_source, sources
from meetsafe.detection.base import MAX_HEAD_IMAGES
from meetsafe.detection.heads.shared_alarms import SharedAlarms
from meetsafe.guard.calibration import Calibration
from meetsafe.guard.drift import Drift
from meetsafe.guard.file import Contents, write_guard
from meetsafe.guard.speed import close_calls, fast_copy, is_private
from meetsafe.guard.split import parse_rate, unseen_by
from meetsafe.guard.verdict import Row, Verdict
from meetsafe.models.classifier import NOT_FINITE, Classifier, plain_mode
from meetsafe.models.classifier.identity import fingerprints, revision
from meetsafe.ops.conformal import p_values, rate_interval
from meetsafe.support.feedback import progress, warn
from meetsafe.support.storage import PathLike
from meetsafe.team import ALONE, Team


class Guard:
    """Classifies images and flags those that look attacked. `meetsafe.fit` makes one."""

    def __init__(self, contents: Contents, fast: Classifier | None = None) -> None:
        self.classifier, self.detector = contents.classifier, contents.detector
        self.name, self.calibration = contents.name, contents.calibration
        self.fingerprints, self._low_precision = contents.fingerprints, contents.low_precision
        self._revision, self._fast = revision(self.classifier), fast

    @property
    def fingerprint(self) -> str:
        return self.fingerprints[0]

    @property
    def alarm_rate(self) -> float:
        return self.calibration.rate

    @property
    def alarm_interval(self) -> tuple[float, float]:
        """The 95% interval of the true false-alarm rate, given the size of the calibration set."""
        return rate_interval(self.alarm_rate, len(self.calibration.scores))

    def __getstate__(self) -> dict[str, Any]:
        # Packed weights cannot be copied or pickled, and are soon made again.
        return vars(self) | {"_fast": None}

    def __repr__(self) -> str:
        return f"<Guard {self.name!r} at a {self.alarm_rate * 100:g}% alarm rate>"

    def summary(self) -> str:
        low, high = self.alarm_interval
        return (
            f"Detector {self.name!r} ({', '.join(self.detector.names)}), fitted on "
            f"{len(self.calibration.learned):,} images and calibrated on "
            f"{len(self.calibration.scores):,} others.\n"
            f"False-alarm rate {self.alarm_rate * 100:g}% (95% interval {low:.2%} to {high:.2%}).\n"
            "Use clean images that the model never trained on: its training images look too easy, "
            f"and real traffic would be flagged more often.\n{self.stands_up_to}"
        )

    @property
    def stands_up_to(self) -> str:
        if self.detector.sentinel is None:
            return (
                "This guard stops attacks made for the bare model. An attacker who knows the guard "
                "gets past it; to resist one, give it a sentinel from `meetsafe harden`."
            )
        return (
            "This guard stops attacks made for the bare model, and resists an attacker who knows "
            "the guard as far as its sentinel is robust; `meetsafe audit` measures how far."
        )

    def __call__(self, images: Any) -> Verdict:
        """Judge images. One that cannot be checked raises ValueError; `scan` goes on instead."""
        parts = [self.verdict(each) for each in self._image_sets(images) if len(each)]
        return Verdict.joined(parts, images.device if isinstance(images, Tensor) else "cpu")

    def verdict(self, images: ImageSet) -> Verdict:
        verdict = Verdict.joined([self.judge(batch) for batch in images], "cpu")
        for row in images.rows[verdict.score.isnan().numpy()]:
            raise ValueError(f"{images.name(row)}: {NOT_FINITE}")
        return verdict

    def scan(self, images: Any, team: Team = ALONE, drift: Drift | None = None) -> Iterator[Row]:
        """Yield a row an image: its `file` and its verdict, or its `file` and an `error`.

        It warns when far more is flagged than the rate promises. Calls may share one `drift`.
        """
        drift = drift or Drift(self.calibration)
        for each in self._image_sets(images):
            with progress("Scanning", len(each)) as advance:
                for rows in self.rows(each, team):
                    for row in rows:
                        if "error" not in row and (notice := drift.see(row["signal"])):
                            warn(str(notice))
                        yield row
                    advance(len(rows))

    def rows(self, images: ImageSet, team: Team = ALONE) -> Iterator[list[Row]]:
        """Each batch's rows, in order. Ranks take the batches in turn."""
        turns = np.arange(len(images)) // images.batch_size
        own = images[turns % team.size == team.rank].batches()
        for _ in range(0, len(images), team.size * images.batch_size):
            batch = next(own, None)
            yield from team.gather([] if batch is None else self._rows(images, batch))

    def _rows(self, images: ImageSet, batch: Batch) -> list[Row]:
        verdict = self.judge(batch.pixels)
        errors = (
            dict.fromkeys(verdict.score.isnan().nonzero()[:, 0].tolist(), NOT_FINITE) | batch.errors
        )
        return [
            {"file": images.name(batch.rows[place])}
            | ({"error": errors[place]} if place in errors else row)
            for place, row in enumerate(verdict.rows(self.classifier.classes))
        ]

    @plain_mode()
    def judge(self, pixels: Tensor) -> Verdict:
        """One batch at the model's shape. An image with no finite score is flagged, with NaN."""
        self._follow_model()
        fast = self._fast_copy()
        if fast is self.classifier:
            return self.judge_on(pixels, fast)
        # It saves a tenth on one image, but must leave no trace in the user's own modules.
        with torch.inference_mode() if is_private(fast) else nullcontext():
            verdict = self.judge_on(pixels, fast)
        close = close_calls(fast, verdict.logits, verdict.score, self.calibration)
        if not close.any():
            return verdict.cloned()
        return verdict.overruled(close, self.judge_on(pixels[close], self.classifier))

    def _fast_copy(self) -> Classifier:
        if self._fast is None:
            self._fast = fast_copy(
                self.classifier, self.detector, low_precision=self._low_precision
            )
        return self._fast

    def judge_on(self, pixels: Tensor, classifier: Classifier) -> Verdict:
        """The verdict by this classifier alone: the guard's own, or a faster copy."""
        trace, values = self.detector.read(pixels.to(classifier.device), classifier)
        score = self.detector.head(values).amax(1).cpu()
        checked = values.isfinite().all(1).cpu() & score.isfinite()
        p_value = p_values(score, self.calibration.scores).where(checked, torch.nan)
        flagged = ~(p_value > self.alarm_rate)
        return Verdict(
            label=trace.label.cpu(),
            flagged=flagged,
            p_value=p_value,
            score=score.where(checked, torch.nan),
            logits=trace.logits.cpu(),
            signals=self.detector.named(values.cpu()),
            blame=self.detector.blame(values) if flagged.any() else flagged.long(),
        )

    @property
    def threshold(self) -> float:
        """An image is flagged exactly when its score is above this."""
        return self.calibration.threshold

    @property
    def layers(self) -> set[str]:
        return self.detector.layers

    @property
    def keyed(self) -> bool:
        return self.classifier.is_random or self.detector.keyed

    def redrawn(self) -> Self:
        self._follow_model()
        other = copy.copy(self)
        other.classifier, other.detector = self.classifier.redrawn(), self.detector.redrawn()
        other._fast = other.classifier
        return other

    @property
    def bottleneck(self) -> Backing | None:
        sentinel, head = self.detector.sentinel, self.detector.head
        if sentinel is None or not isinstance(head, SharedAlarms):
            return None
        needed = -head.last_value_at(self.threshold)
        return Backing(self.classifier, sentinel.supports, needed, sentinel.passes)

    def respond(self, images: Tensor, choose: ChooseClass, classifier: Classifier) -> Response:
        if classifier is self.classifier:
            self._follow_model()
        trace = classifier.trace(images, self.layers)
        trace = replace(trace, label=choose(trace.logits.detach()))
        scores = self.detector.head(self.detector.measure(images, trace, classifier))
        return Response(trace.logits, (scores - self.threshold).float())

    def decide(self, images: Tensor) -> tuple[Tensor, Tensor]:
        verdict = self.judge(images)
        return verdict.label.to(images.device), verdict.flagged.to(images.device)

    @plain_mode()
    def recalibrate(self, images: Any, alarm_rate: float | str | None = None) -> Self:
        """Move the guard, in place, to clean images from a new camera or source.

        Given enough of them, a share first rescales the signals, so that one that the new source
        has shifted does not drown the others. Never use images that an attacker could have sent.
        """
        self._follow_model()
        rate = self.alarm_rate if alarm_rate is None else parse_rate(alarm_rate)
        classifier, old = self.classifier, self.calibration
        source = single_source(images, classifier.geometry.channels)
        fresh = unseen_by(Distinct.of(classifier.images(source), classifier.seed), classifier)
        fresh = fresh.without(old.learned, "the detector was fitted on")
        for_head, held_out = fresh.split(rate, 0, MAX_HEAD_IMAGES)
        # Work on a copy, so that a failure leaves the guard as it was.
        detector = copy.deepcopy(self.detector)
        if len(for_head) >= detector.head.refit_images:
            detector.fit_head(self._fast_copy(), for_head.images, rate)
        else:
            for_head, held_out = fresh.split(rate, 0, 0)
        learned = torch.cat([old.learned, for_head.hashes])
        self.calibration = Calibration.measure(self._fast_copy(), detector, held_out, learned, rate)
        self.detector = detector
        return self

    def save(self, path: PathLike) -> None:
        """Write one safetensors file, atomically. It holds no weights of the model, and no code."""
        self._follow_model()
        parts = self.classifier, self.detector, self.name, self.calibration, self.fingerprints
        write_guard(path, Contents(*parts, self._low_precision))

    def _image_sets(self, images: Any) -> Iterator[ImageSet]:
        total = 0
        for source in sources(images, self.classifier.geometry.channels):
            total += len(source)
            yield self.classifier.images(source)
        if total == 0:
            raise ValueError("no images were given")

    def _follow_model(self) -> None:
        """Go with the module to another device, and refuse to go on if it has been retrained."""
        if (current := revision(self.classifier)) != self._revision:
            if (found := fingerprints(self.classifier)) != self.fingerprints:
                whose = "sentinel" if found[0] == self.fingerprint else "model"
                raise ValueError(f"the {whose}'s weights changed after fitting; fit a new guard")
            self.detector.to(self.classifier.device)
            self._revision, self._fast = current, None
