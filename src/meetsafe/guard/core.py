"""The guard, as users hold it."""

from collections.abc import Iterator
from typing import Any, Self

from torch import Tensor, nn

from meetsafe.data.sources import single_source
from meetsafe.guard.file import write_guard
from meetsafe.guard.judge import Judge
from meetsafe.guard.recalibration import recalibrated
from meetsafe.guard.rejecting import RejectingModule
from meetsafe.guard.scanning import scan, verdicts
from meetsafe.guard.split import parse_rate
from meetsafe.guard.summary import summary
from meetsafe.guard.verdict import Row, Verdict
from meetsafe.ops.conformal import rate_interval
from meetsafe.support.storage import PathLike


class Guard:
    """Classifies images and flags those that look attacked.

    `meetsafe.fit` makes one, and `meetsafe.load` opens a saved one.
    """

    def __init__(self, judge: Judge) -> None:
        self._judge = judge

    @property
    def alarm_rate(self) -> float:
        """The share of clean images that may be flagged."""
        return self._judge.scorer.calibration.rate

    @property
    def alarm_interval(self) -> tuple[float, float]:
        """The 95% interval of the true false-alarm rate, given the number of held-out images."""
        return rate_interval(self.alarm_rate, len(self._judge.scorer.calibration.scores))

    @property
    def threshold(self) -> float:
        """The score above which an image is flagged."""
        return self._judge.scorer.calibration.threshold

    @property
    def class_names(self) -> list[str] | None:
        """The name of each of the model's classes, if they are known."""
        classes = self._judge.scorer.classifier.classes
        return [classes.name(index) for index in range(classes.count)] if classes.names else None

    @property
    def harmless(self) -> tuple[int, ...]:
        """The only labels with which an image can be flagged. If empty, it can be with any."""
        return self._judge.scorer.harmless

    def as_module(self) -> nn.Module:
        """Return the guarded model as a differentiable module, for other tools to attack.

        Returns:
            A module from floats in [0, 1] of the model's input shape to logits shaped
            (N, classes + 1). The last class wins exactly when the guard flags the image. An attack
            has evaded the guard only if some other wrong class wins.
        """
        return RejectingModule(self._judge)

    def __repr__(self) -> str:
        return f"<Guard {self._judge.name!r} at a {self.alarm_rate * 100:g}% alarm rate>"

    def summary(self) -> str:
        """Return the text that `fit` prints: what is in the guard, and what it stands up to."""
        return summary(self._judge)

    def __call__(self, images: Any) -> Verdict:
        """Judge images.

        Args:
            images: A tensor, an array, PIL images, paths, a folder, a Dataset or a DataLoader.

        Returns:
            The verdict. It is on the images' device if they were a tensor, and else on the CPU.

        Raises:
            ValueError: An image cannot be checked, or the model has changed since the fit.
        """
        parts = list(verdicts(self._judge, images))
        return Verdict.joined(parts, images.device if isinstance(images, Tensor) else "cpu")

    def scan(self, images: Any) -> Iterator[Row]:
        """Judge images one batch at a time, and go on past those that cannot be checked.

        It gives a `MeetSafeWarning` when far more images are flagged than the rate promises.

        Args:
            images: As for calling the guard.

        Returns:
            A dictionary for each image, with its `file` and either its verdict or an `error`.

        Raises:
            ValueError: There are no images, or the model has changed since the fit.
        """
        return scan(self._judge, images)

    def recalibrate(
        self, images: Any, alarm_rate: float | str | None = None, *, force: bool = False
    ) -> Self:
        """Move the guard, in place, to clean images from a new camera or source.

        Given enough images, half of them first rescale the signals, so that one which the new
        source has shifted does not drown the others. Never use images that an attacker could
        have sent.

        Args:
            images: Clean images from the new source.
            alarm_rate: A new rate, such as 0.02 or "2%". By default the rate stays.
            force: Go on even if the guard flags far more of these images than its rate.

        Returns:
            The guard itself.

        Raises:
            ValueError: There are too few images, or they look attacked and `force` is not set.
                The guard is then left as it was.
        """
        rate = self.alarm_rate if alarm_rate is None else parse_rate(alarm_rate)
        classifier = self._judge.scorer.classifier
        fresh = classifier.images(single_source(images, classifier.geometry.channels))
        self._judge = recalibrated(self._judge, fresh, rate, force=force)
        return self

    def save(self, path: PathLike) -> None:
        """Write the guard as one safetensors file, which holds no code and no weights of the model.

        Args:
            path: The file to write. An interrupted save leaves an older file as it was.

        Raises:
            ValueError: The path holds something other than a guard or cannot be written, or the
                model has changed since the fit.
        """
        write_guard(path, self._judge)


def judge_of(guard: Guard) -> Judge:
    """Return a guard's inner workings, for the rest of the package."""
    if not isinstance(guard, Guard):
        raise ValueError(f"this takes a guard from fit or load, not {type(guard).__name__}")
    return guard._judge
