"""The processes that share one job under `torchrun`. One process needs no launcher."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import distributed

Item = TypeVar("Item")
Result = TypeVar("Result")

# A rank may wait for another to train a whole model.
PATIENCE = timedelta(days=30)


@dataclass(frozen=True)
class Team:
    """Every rank must make the same calls in the same order."""

    rank: int = 0
    size: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, own: Result) -> list[Result]:
        """Each rank's value, on every rank."""
        everyone: list[Any] = [own] * self.size
        if self.size > 1:
            distributed.all_gather_object(everyone, own)
        return everyone

    def share(self, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """`work` for each item, in order. Ranks take the items in turn."""
        done = self.gather([work(item) for item in items[self.rank :: self.size]])
        return [done[index % self.size][index // self.size] for index in range(len(items))]


ALONE = Team()


@contextmanager
def launched() -> Iterator[Team]:
    """The team that `torchrun` started, with a GPU for each rank if there are any."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield ALONE
        return
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    distributed.init_process_group(backend, timeout=PATIENCE)
    try:
        yield Team(distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()
