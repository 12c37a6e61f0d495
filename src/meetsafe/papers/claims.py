"""Deciding from the measured cells whether a paper's claim holds."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean
from typing import Any

from torch import Tensor

from meetsafe.papers.report import Table

RULE = (
    "Each verdict is computed from this run. A cell is for or against a claim only if its figure "
    "is clearly on that side of the limit, at 95% confidence over all of the claim's cells. A "
    "claim is upheld if at least half are for it and none is against, contradicted if some are "
    "against and none is for, mixed if there are both, and otherwise undecided. The confidence "
    "allows for the sample of images, but not for the luck of training."
)


@dataclass(frozen=True, order=True)
class Figure:
    """A measured number and its standard error. An error of 0 means that none is known."""

    value: float
    error: float = 0.0

    def __sub__(self, other: "Figure") -> "Figure":
        return Figure(self.value - other.value, math.hypot(self.error, other.error))

    @staticmethod
    def share(hits: Tensor) -> "Figure":
        """The error is Agresti and Coull's, which does not vanish at a share of 0 or 1."""
        centre = (float(hits.sum()) + 2) / (len(hits) + 4)
        error = math.sqrt(centre * (1 - centre) / (len(hits) + 4))
        return Figure(float(hits.double().mean()), error)

    @staticmethod
    def mean(figures: Sequence["Figure"]) -> "Figure":
        """The errors are averaged too, as they must be if the figures share their images."""
        return Figure(fmean(each.value for each in figures), fmean(each.error for each in figures))


def differences(pairs: Iterable[tuple[Figure | None, Figure | None]]) -> list[Figure]:
    """Subtract the second of each pair from the first, wherever both were measured."""
    return [first - second for first, second in pairs if first and second]


@dataclass(frozen=True)
class Claim:
    """A claim holds in a cell whose `measure` is above the `limit`, or with `below` under it."""

    text: str
    measure: str
    cells: Sequence[Figure]
    limit: float = 0.0
    below: bool = False

    def record(self) -> dict[str, Any]:
        count, sign = len(self.cells), -1 if self.below else 1
        errors = NormalDist().inv_cdf(1 - 0.025 / max(1, count))
        margins = [(sign * (c.value - self.limit), errors * c.error) for c in self.cells]
        agree = sum(margin > needed for margin, needed in margins)
        against = sum(margin < -needed for margin, needed in margins)
        if against:
            verdict = "mixed" if agree else "contradicted"
        else:
            verdict = "not tested" if not count else "upheld" if 2 * agree >= count else "undecided"
        return {
            "claim": self.text,
            "verdict": verdict,
            "test": f"{self.measure} is {'below' if self.below else 'above'} {self.limit:g}",
            "mean": fmean(cell.value for cell in self.cells) if count else None,
            "cells": count,
            "for": agree,
            "against": against,
        }


def claims_table(records: Iterable[dict[str, Any]]) -> Table:
    rows = [
        [
            *(record[key] for key in ("claim", "verdict", "test")),
            "-" if record["mean"] is None else f"{record['mean']:.3f}",
            "{for}, {against} of {cells}".format_map(record),
        ]
        for record in records
    ]
    headings = ["Claim", "Verdict", "Test", "Mean", "Cells for, against"]
    return Table("Do the paper's claims hold?", RULE, headings, rows, is_prose=True)
