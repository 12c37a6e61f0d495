"""Kernel ridge regression between unit vectors, with its leave-one-out predictions."""

from collections.abc import Sequence

from torch import Tensor, linalg

PENALTIES = (0.01, 0.03, 0.1, 0.3, 1.0)


def kernel(queries: Tensor, references: Tensor) -> Tensor:
    """Return the Gaussian kernel exp(-|q - r|² / 2) between rows of length 1."""
    return (queries @ references.T - 1).exp()


def fit_ridge(
    references: Tensor, targets: Tensor, penalties: Sequence[float] = PENALTIES
) -> tuple[Tensor, Tensor]:
    """Fit with the penalty whose leave-one-out error is least.

    Returns:
        The weights, so that `kernel(queries, references) @ weights` predicts, and the prediction
        that each reference would get if it were left out.
    """
    values, vectors = linalg.eigh(kernel(references.double(), references.double()))
    rotated, fits = vectors.T @ targets.double(), []
    for penalty in penalties:
        shrunk = 1 / (values + penalty)
        weights = vectors @ (shrunk[:, None] * rotated)
        fits.append((weights, weights / (vectors.square() @ shrunk)[:, None]))
    weights, errors = min(fits, key=lambda fit: float(fit[1].square().sum()))
    return weights.to(targets), targets - errors.to(targets)
