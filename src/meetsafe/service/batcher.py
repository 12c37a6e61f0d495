"""Judging the images of concurrent requests together."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice

from meetsafe.data.sources import Uploads
from meetsafe.guard.core import Guard
from meetsafe.guard.verdict import Row
from meetsafe.service.intake import File

# Taking more than one batch at a time lets the next be decoded while this one is judged.
BATCHES_AT_ONCE = 2

Waiting = tuple[list[File], asyncio.Future[list[Row]]]


class Batcher:
    """Nothing waits for company: whatever arrived during one batch makes up the next."""

    def __init__(self, guard: Guard, judged: Callable[[list[Row]], None]) -> None:
        self._guard, self._judged = guard, judged
        self._waiting: asyncio.Queue[Waiting] = asyncio.Queue()

    async def rows(self, files: list[File]) -> list[Row]:
        answer: asyncio.Future[list[Row]] = asyncio.get_running_loop().create_future()
        self._waiting.put_nowait((files, answer))
        return await answer

    async def run(self) -> None:
        enough = BATCHES_AT_ONCE * self._guard.classifier.batch_size
        # One thread, since PyTorch keeps a pool of its own for each that calls it.
        with ThreadPoolExecutor(1) as thread:
            while True:
                group = [await self._waiting.get()]
                while not self._waiting.empty() and sum(len(f) for f, _ in group) < enough:
                    group.append(self._waiting.get_nowait())
                await self._answer(group, thread)

    async def _answer(self, group: list[Waiting], thread: ThreadPoolExecutor) -> None:
        files = [file for own, _ in group for file in own]
        try:
            rows = await asyncio.get_running_loop().run_in_executor(thread, self._judge, files)
        except Exception as error:  # The model's own failure; later requests may still succeed.
            for _, answer in group:
                if not answer.done():
                    answer.set_exception(error)
            return
        self._judged(rows)
        remaining = iter(rows)
        for own, answer in group:
            own_rows = list(islice(remaining, len(own)))
            if not answer.done():
                answer.set_result(own_rows)

    def _judge(self, files: list[File]) -> list[Row]:
        return list(chain(*self._guard.rows(self._guard.classifier.images(Uploads(files)))))
