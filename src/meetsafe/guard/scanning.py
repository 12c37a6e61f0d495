"""Judging a stream of images, with a row for each one, even if it cannot be checked."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from meetsafe.data.decode import SEVERAL_FRAMES
from meetsafe.data.images import Batch, ImageSet
from meetsafe.data.sources import sources
from meetsafe.guard.drift import Drift
from meetsafe.guard.frames import animation_verdict
from meetsafe.guard.judge import Judge
from meetsafe.guard.verdict import Row, Verdict
from meetsafe.models.classifier import NOT_FINITE, Classifier
from meetsafe.support.feedback import progress, warn
from meetsafe.team import ALONE, Team


def image_sets(classifier: Classifier, images: Any) -> Iterator[ImageSet]:
    """Yield the user's images in parts, at the model's shape. Having none is an error."""
    total = 0
    for source in sources(images, classifier.geometry.channels):
        yield replace(classifier.images(source), first=total)
        total += len(source)
    if total == 0:
        raise ValueError("no images were given")


def scan(
    judge: Judge, images: Any, team: Team = ALONE, drift: Drift | None = None
) -> Iterator[Row]:
    """Yield each image's row, and warn of drift. Several calls may share one `drift`."""
    drift = drift or Drift(judge.scorer.calibration, judge.scorer.harmless)
    for each in image_sets(judge.scorer.classifier, images):
        with progress("Scanning", len(each)) as advance:
            for rows in batch_rows(judge, each, team):
                for row in rows:
                    is_still = "error" not in row and "frames" not in row
                    if is_still and (notice := drift.see(row["signal"], row["label"])):
                        warn(str(notice))
                    yield row
                advance(len(rows))


def batch_rows(judge: Judge, images: ImageSet, team: Team = ALONE) -> Iterator[list[Row]]:
    """Yield each batch's rows, in order. The team's ranks take the batches in turn."""
    turns = np.arange(len(images)) // images.batch_size
    own = images[turns % team.size == team.rank].batches()
    for _ in range(0, len(images), team.size * images.batch_size):
        batch = next(own, None)
        yield from team.gather([] if batch is None else _rows(judge, images, batch))


def verdicts(judge: Judge, images: Any) -> Iterator[Verdict]:
    """Yield a verdict for each batch. Raise ValueError if an image cannot be checked."""
    for each in image_sets(judge.scorer.classifier, images):
        judge.check_weights()
        for batch in each.batches():
            verdict, errors = _checked(judge, each, batch)
            each.refuse_errors(replace(batch, errors=errors))
            rows = batch.rows.tolist()
            is_named = any(map(each.source.name, rows))
            yield replace(verdict, files=list(map(each.name, rows))) if is_named else verdict


def _rows(judge: Judge, images: ImageSet, batch: Batch) -> list[Row]:
    judge.check_weights()
    verdict, errors = _checked(judge, images, batch)
    return [
        {"file": images.name(batch.rows[place])}
        | ({"error": errors[place]} if place in errors else row)
        for place, row in enumerate(verdict)
    ]


def _checked(judge: Judge, images: ImageSet, batch: Batch) -> tuple[Verdict, dict[int, str]]:
    """Judge a batch and its animations. Also return why, for each image that has no verdict."""
    verdict, errors = judge.verdict(batch.pixels), dict(batch.errors)
    for place, share in batch.seen.items():
        verdict.seen[place] = share
    # Animations are decoded one at a time, since each can be as large as many batches.
    parts, order = [verdict], list(range(len(verdict)))
    for place in [place for place, error in errors.items() if error == SEVERAL_FRAMES]:
        try:
            frames = images.frames(int(batch.rows[place]))
        except ValueError as error:
            errors[place] = str(error)
            continue
        del errors[place]
        order[place] = len(verdict) + len(parts) - 1
        parts.append(animation_verdict(judge, frames))
    if len(parts) > 1:
        verdict = Verdict.joined(parts, "cpu")[order]
    unscored = verdict.score.isnan().nonzero()[:, 0].tolist()
    return verdict, dict.fromkeys(unscored, NOT_FINITE) | errors
