"""A queue in which small jobs overtake large ones, and no job waits for ever."""

import asyncio
import heapq
from collections.abc import Sequence
from itertools import count
from typing import Generic, TypeVar

Item = TypeVar("Item")


class FairQueue(Generic[Item]):
    """Serves jobs in the order in which they would finish if all shared the worker equally.

    This is known as the fair sojourn protocol. Only the event loop may use the queue.
    """

    def __init__(self) -> None:
        # Under equal sharing: the work that a job open from the start would have been given so far,
        # and the values of that at which the open jobs would finish.
        self._clock = 0.0
        self._finishes: list[float] = []
        self._items: asyncio.PriorityQueue[tuple[float, int, float, Item]] = asyncio.PriorityQueue()
        self._arrivals = count()

    def empty(self) -> bool:
        return self._items.empty()

    def put(self, job: Sequence[tuple[Item, float]]) -> None:
        """Add a job's items, each with its cost."""
        finish = self._clock + sum(cost for _, cost in job)
        heapq.heappush(self._finishes, finish)
        for item, cost in job:
            self._items.put_nowait((finish, next(self._arrivals), cost, item))

    async def get(self) -> Item:
        """Take the next item, waiting for one if there is none."""
        _, _, work, item = await self._items.get()
        while (
            self._finishes
            and (gap := self._finishes[0] - self._clock) * len(self._finishes) <= work
        ):
            work -= gap * len(self._finishes)
            self._clock = heapq.heappop(self._finishes)
        if self._finishes:
            self._clock += work / len(self._finishes)
        return item
