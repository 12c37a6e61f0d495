"""Nearest neighbours and local reachability density."""

import torch
from torch import Tensor
from torch.nn import functional as F

QUERY_BLOCK = 128
GROUP = 16


@torch.no_grad()
def _nearest_rows(queries: Tensor, references: Tensor, k: int) -> Tensor:
    groups = max(k, -(-len(references) // GROUP))
    padding = groups * GROUP - len(references)
    # A query's own squared length changes no ranking, so one matrix product is enough.
    offsets = F.pad(references.square().sum(1), (0, padding), value=torch.inf)
    columns = F.pad(references.T, (0, padding))
    members = groups * torch.arange(GROUP, device=queries.device)[:, None]
    rows = []
    for block in queries.split(QUERY_BLOCK):
        ranks = torch.addmm(offsets, block, columns, alpha=-2)
        # The k nearest lie in the k groups with the least minima, and a minimum is far cheaper
        # than a top-k.
        best = ranks.view(-1, GROUP, groups).amin(1).topk(k, largest=False, sorted=False).indices
        candidates = (best[:, None] + members).flatten(1)
        rows.append(candidates.gather(1, ranks.gather(1, candidates).topk(k, largest=False)[1]))
    return torch.cat(rows)


def nearest(queries: Tensor, references: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Distances to each query's k nearest references, and their rows, nearest first.

    Gradients flow through the distances to the neighbours found.
    """
    # A NaN query ranks the padding with the rest; its distances are NaN whichever rows it gets.
    rows = _nearest_rows(queries, references, k).clamp(max=len(references) - 1)
    return (queries[:, None] - references[rows]).norm(dim=2), rows


def k_distances(references: Tensor, k: int) -> Tensor:
    """Each reference's distance to its k-th nearest other reference."""
    return nearest(references, references, k + 1)[0].amax(1)


def mean_reachability(queries: Tensor, references: Tensor, k_distance: Tensor, k: int) -> Tensor:
    """1 / LRD: equations 2 and 3 of Stenhuis et al. (2025)."""
    distances, rows = nearest(queries, references, k)
    return torch.maximum(distances, k_distance[rows]).mean(1)
