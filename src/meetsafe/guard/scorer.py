"""The rule by which a guard judges images, as one module."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from meetsafe.attacks.objective import ChooseClass
from meetsafe.data.images import ImageSet
from meetsafe.detection.alarm_scale import AlarmScale
from meetsafe.detection.base import Detector
from meetsafe.guard.calibration import Calibration
from meetsafe.models.classifier import EXACT, NOT_FINITE, Classifier, Execution, Trace
from meetsafe.ops.conformal import p_values
from meetsafe.ops.margins import is_among
from meetsafe.sentinels.base import Sentinel
from meetsafe.sentinels.robust import RobustSentinel


class Scores(NamedTuple):
    """A scorer's answer.

    `values` has a column for each of its `names`, and `sentinel_labels` one for each sentinel.
    """

    label: Tensor
    flagged: Tensor
    p_value: Tensor
    score: Tensor
    logits: Tensor
    values: Tensor
    sentinel_labels: Tensor


class Scorer(nn.Module):
    """A pure function from pixels to label, flag, p-value and score.

    The detector's signals and the sentinels give *values*. These become *alarms* on one scale, the
    largest alarm is the *score*, and its rank among held-out clean scores is the *p-value*.
    Judging, attacks and the ONNX graph all use this one module. If some classes are `harmless`,
    only an image with one of their labels can be flagged.
    """

    calibration: Calibration
    harmless: tuple[int, ...] = ()

    def __init__(
        self,
        classifier: Classifier,
        detector: Detector,
        sentinels: Sequence[Sentinel] = (),
        harmless: Sequence[int] = (),
    ) -> None:
        super().__init__()
        self.classifier, self.detector, self.sentinels = classifier, detector, tuple(sentinels)
        self.harmless = tuple(harmless)
        self.sentinel = nn.ModuleList(sentinels)
        # The detector's alarms need a scale of their own only beside those of sentinels.
        self.scale = AlarmScale()

    @property
    def classifiers(self) -> list[Classifier]:
        """The model, and then each sentinel's network."""
        return [self.classifier, *(sentinel.classifier for sentinel in self.sentinels)]

    @property
    def names(self) -> list[str]:
        """The name of each column of values: the detector's, and then the sentinels'."""
        return self.detector.names + [name for each in self.sentinels for name in each.names]

    @property
    def robust_sentinels(self) -> list[RobustSentinel]:
        """The robust ones, which come first among the sentinels."""
        return [each for each in self.sentinels if isinstance(each, RobustSentinel)]

    @property
    def alarm_groups(self) -> list[list[str]]:
        """For each alarm, the names of the values that it is made of."""
        own = self.detector.head.alarm_groups(self.detector.names)
        return own + [[name] for each in self.sentinels for name in each.names]

    @property
    def robust_alarms(self) -> slice:
        """Where the robust sentinels' alarms are among all alarms."""
        first = len(self.detector.head.alarm_groups(self.detector.names))
        return slice(first, first + len(self.robust_sentinels))

    def forward(
        self, images: Tensor, execution: Execution = EXACT, valid: Tensor | bool = True
    ) -> Scores:
        """Judge a batch. An image with no finite score, or not `valid`, is flagged and gets NaN."""
        trace, values = self.measure(images, execution)
        clean_scores = self.calibration.scores
        score = self.alarms(values).amax(1)
        checked = (values.isfinite().all(1) & score.isfinite() & valid).to(clean_scores.device)
        score = score.where(self.can_flag(trace.label), clean_scores[:1].to(score.device))
        score = score.to(clean_scores.device).where(checked, torch.nan)
        p_value = p_values(score, clean_scores).where(checked, torch.nan)
        # The ONNX exporter would round a plain number to float32.
        flagged = ~(p_value > clean_scores.new_tensor([self.calibration.rate]))
        labels = [trace.label, *(trace.views[each][0].argmax(1) for each in self.sentinels)]
        own = torch.stack(labels, 1)[:, 1:]
        return Scores(trace.label, flagged, p_value, score, trace.logits, values, own)

    def can_flag(self, labels: Tensor) -> Tensor:
        """Return whether an image with each of these predicted labels can be flagged."""
        return is_among(labels, self.harmless) if self.harmless else labels >= 0

    def measure(
        self, images: Tensor, execution: Execution, choose: ChooseClass | None = None
    ) -> tuple[Trace, Tensor]:
        """Return the model's pass and the values, for the predicted class or `choose(logits)`."""
        classifier = self.classifier.run_with(execution)
        images = images.to(classifier.device)
        trace = self.detector.trace(images, classifier)
        if choose is not None:
            trace = replace(trace, label=choose(trace.logits.detach()))
        values = [self.detector(images, trace, classifier)]
        views = dict(trace.views)
        for sentinel in self.sentinels:
            views[sentinel] = [scores := sentinel.class_scores(images, execution)]
            values.append(sentinel(scores, trace).double())
        return replace(trace, views=views), torch.cat(values, 1)

    def measure_all(self, images: ImageSet, execution: Execution, description: str) -> Tensor:
        """Return the values of clean images. Raises ValueError if any is not finite."""
        return self.measure_with_logits(images, execution, description, keep=False)[0]

    def measure_with_logits(
        self, images: ImageSet, execution: Execution, description: str, keep: bool = True
    ) -> tuple[Tensor, Tensor]:
        """Return what `measure_all` does, and with `keep` also the model's logits."""
        # One block for all rows, since many small ones would fragment the memory.
        values, done = torch.empty(len(images), len(self.names), dtype=torch.float64), 0
        logits = torch.empty(len(images) * keep, self.classifier.classes.count)
        for batch in images.tracked(description):
            rows, done = slice(done, done + len(batch)), done + len(batch)
            trace, values[rows] = self.measure(batch, execution)
            if keep:
                logits[rows] = trace.logits
        for row in images.rows[~values.isfinite().all(1).numpy()]:
            raise ValueError(f"{images.name(row)}: {NOT_FINITE}")
        return values.to(self.classifier.device), logits.to(self.classifier.device)

    def divided(self, values: Tensor) -> list[Tensor]:
        """Split values or alarms into the detector's columns and each sentinel's."""
        widths = [len(each.names) for each in self.sentinels]
        return list(values.split([values.shape[1] - sum(widths), *widths], 1))

    def unscaled_alarms(self, values: Tensor) -> Tensor:
        """Return the alarms before the alarm rate is divided among them."""
        own, *others = self.divided(values)
        return torch.cat([self.detector.head(own), *others], 1)

    def alarms(self, values: Tensor) -> Tensor:
        """Return the alarms of the detector's head, and then those of the sentinels."""
        if not self.sentinels:
            return self.detector.head.forward(values)
        own, *others = self.divided(values)
        scaled = (each.scale(part) for each, part in zip(self.sentinels, others, strict=True))
        return torch.cat([self.scale(self.detector.head(own)), *scaled], 1)

    def most_unusual(self, values: Tensor) -> Tensor:
        """Return the column of values that lies behind each image's score."""
        alarms, own = self.alarms(values), self.divided(values)[0]
        highest, from_head = alarms.argmax(1), alarms.shape[1] - (values.shape[1] - own.shape[1])
        in_head = self.detector.head.most_unusual(own, highest.clamp(max=from_head - 1))
        return in_head.where(highest < from_head, highest - from_head + own.shape[1])
