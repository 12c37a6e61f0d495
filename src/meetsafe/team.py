"""The processes that share one job under `torchrun`. One process needs no launcher."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

Item = TypeVar("Item")
Result = TypeVar("Result")

# A rank may wait for another to train a whole model.
TIMEOUT = timedelta(days=30)


@dataclass(frozen=True)
class Team:
    """One process's view of the group. Every rank must make the same calls in the same order."""

    rank: int = 0
    size: int = 1
    nccl: "distributed.ProcessGroup | None" = None

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, own: Result) -> list[Result]:
        """Wait for all ranks, and return every rank's value in rank order."""
        everyone: list[Any] = [own] * self.size
        if self.size > 1:
            distributed.all_gather_object(everyone, own)
        return everyone

    def share(self, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Divide the items among the ranks, and return all of `work`'s results in order."""
        done = self.gather([work(item) for item in items[self.rank :: self.size]])
        return [done[index % self.size][index // self.size] for index in range(len(items))]

    def synchronised(self, module: nn.Module, *, may_skip_weights: bool) -> nn.Module:
        """Wrap a module so that its gradients are averaged over the ranks."""
        if self.size == 1:
            return module
        group = self.nccl if next(module.parameters()).is_cuda else None
        return DistributedDataParallel(
            module, process_group=group, find_unused_parameters=may_skip_weights
        )


ALONE = Team()


@contextmanager
def launched() -> Iterator[Team]:
    """Join the processes that `torchrun` started, and yield this one's `Team`.

    Ranks take their machine's GPUs in turn. Gradients travel by NCCL if PyTorch has it and no two
    ranks share a GPU, which NCCL refuses. Everything else travels by Gloo.
    """
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield ALONE
        return
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if gpus:
        torch.cuda.set_device(local_rank % gpus)
    distributed.init_process_group("gloo", timeout=TIMEOUT)
    try:
        team = Team(distributed.get_rank(), distributed.get_world_size())
        # All ranks must make the same choice, though their machines may differ.
        if all(team.gather(local_rank < gpus and distributed.is_nccl_available())):
            group = distributed.new_group(backend="nccl", timeout=TIMEOUT)
            team = replace(team, nccl=cast("distributed.ProcessGroup", group))
        yield team
    finally:
        distributed.destroy_process_group()
