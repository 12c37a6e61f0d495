"""Nearest neighbours and local reachability density."""

import torch
from torch import Tensor
from torch.nn import functional as F

BLOCK_PAIRS, GROUP, FAR = 1_500_000, 16, 1e30
# Units behind a ReLU are often all zero together, so references can coincide.
DUPLICATE_REACH, MAX_DIMENSION = 1e-6, 1000


def squared_distances(queries: Tensor, references: Tensor) -> Tensor:
    """Return all pairwise squared distances. Unlike `cdist`, this has a finite gradient at 0."""
    lengths = queries.square().sum(1, keepdim=True) + references.square().sum(1)
    return torch.addmm(lengths, queries, references.T, alpha=-2).relu()


@torch.no_grad()
def _shortlist(queries: Tensor, references: Tensor, k: int) -> Tensor:
    """Return the indices of each query's k nearest references, computed in float32."""
    if torch.compiler.is_exporting():  # Blocks would fix the batch size.
        return squared_distances(queries.float(), references.float()).topk(k, largest=False).indices
    groups = max(k, -(-len(references) // GROUP))
    # A query's own squared length changes no ranking, so one matrix product is enough.
    columns = queries.new_zeros(queries.shape[1] + 1, groups * GROUP, dtype=torch.float32)
    columns[:-1, : len(references)] = references.T
    columns[-1] = columns.square().sum(0) / 2
    columns[-1, len(references) :] = FAR
    extended = F.pad(-queries.float(), (0, 1), value=1.0)
    blocks = extended.split(max(1, BLOCK_PAIRS // columns.shape[1]))
    rows, scratch = [], columns.new_empty(len(blocks[0]), columns.shape[1])
    for block in blocks:
        ranks = torch.mm(block, columns, out=scratch[: len(block)]).view(-1, GROUP, groups)
        # The k nearest lie in the k groups with the least minima, and a minimum is far cheaper
        # than a top-k.
        best = ranks.amin(1).topk(k, largest=False, sorted=False).indices
        members = ranks.gather(2, best[:, None].expand(-1, GROUP, -1)).flatten(1)
        places = members.topk(k, largest=False, sorted=False).indices
        rows.append(groups * (places // k) + best.gather(1, places % k))
    # A NaN query ranks the padding with the rest; its distances are NaN whichever rows it gets.
    return torch.cat(rows).clamp_(max=len(references) - 1)


def nearest(queries: Tensor, references: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return distances to each query's k nearest references, and their rows, nearest first.

    Gradients flow through the distances to the neighbours found.
    """
    # One extra candidate lets a near tie for last place be decided in the inputs' own precision.
    rows = _shortlist(queries, references, min(k + 1, len(references)))
    distances, order = (queries[:, None] - F.embedding(rows, references)).norm(dim=2).sort(1)
    return distances[:, :k], rows.gather(1, order[:, :k])


def k_distances(references: Tensor, k: int) -> Tensor:
    """Return each reference's distance to its k-th nearest other reference."""
    return nearest(references, references, k + 1)[0].amax(1)


def mean_reachability(queries: Tensor, references: Tensor, k_distance: Tensor, k: int) -> Tensor:
    """Return 1 / LRD, as in equations 2 and 3 of Stenhuis et al. (2025)."""
    distances, rows = nearest(queries, references, k)
    return torch.maximum(distances, k_distance[rows]).mean(1)


def reference_densities(references: Tensor, k_distance: Tensor, k: int) -> Tensor:
    """Return each reference's LRD among the other references."""
    distances, rows = (part[:, 1:] for part in nearest(references, references, k + 1))
    return 1 / (torch.maximum(distances, k_distance[rows]).mean(1) + DUPLICATE_REACH)


def outlier_factor(
    queries: Tensor, references: Tensor, k_distance: Tensor, densities: Tensor, k: int
) -> Tensor:
    """Return the neighbours' mean density over the query's own (LOF; Breunig et al. 2000)."""
    distances, rows = nearest(queries, references, k)
    reach = torch.maximum(distances, k_distance[rows]).mean(1) + DUPLICATE_REACH
    return densities[rows].mean(1) * reach


def intrinsic_dimension(queries: Tensor, references: Tensor, k: int, floor: float = 0.0) -> Tensor:
    """Return the maximum-likelihood estimate of LID (Ma et al. 2018).

    Distances below `floor` count as that much, so that rounding cannot decide the estimate.
    """
    logs = (nearest(queries, references, k)[0].clamp(min=floor) + DUPLICATE_REACH).log()
    return 1 / (logs.amax(1) - logs.mean(1)).clamp(min=1 / MAX_DIMENSION)
