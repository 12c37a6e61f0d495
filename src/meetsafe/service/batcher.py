"""Decoding and judging the images of concurrent requests, so that small ones are not held up.

One thread judges short batches. It decodes small images itself, and other threads decode large
images and animations and shrink them to the model's size first. Both steps take their work from a
`FairQueue`.
"""

import asyncio
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain
from time import monotonic

from meetsafe.data.decode import SEVERAL_FRAMES
from meetsafe.data.images import MOST_DECODERS, ImageSet, Shaped
from meetsafe.data.sources import Uploads
from meetsafe.guard.core import Guard, judge_of
from meetsafe.guard.scanning import batch_rows
from meetsafe.guard.verdict import Row
from meetsafe.service.fair_queue import FairQueue
from meetsafe.service.intake import File

# Costs are in pixels to decode. Judging one image is counted as this many.
JUDGING_COST = 250_000
LARGE_IMAGE_COST = 500_000
# A new request waits for the batch in progress, so batches are sized to take about this long.
BATCH_SECONDS = 0.25
MIN_BATCH_COST = 4 * JUDGING_COST

# A still image, the frames of an animation, or why the file cannot be read.
Decoded = Shaped | list[Shaped] | str


@dataclass
class _Image:
    """`decoded` is set once a large image or an animation is decoded."""

    file: File
    answer: asyncio.Future[Row]
    decoded: Decoded | None = None

    @property
    def cost(self) -> float:
        """The work that is left. A file with few pixels can still have much to read."""
        file = self.file
        decoding = max(file.frames * file.pixels, len(file.content)) if self.decoded is None else 0
        return decoding + JUDGING_COST * (1 if isinstance(self.decoded, str) else file.frames)

    def fail(self, error: Exception) -> None:
        if not self.answer.done():
            self.answer.set_exception(error)


@dataclass(frozen=True)
class _PartlyDecoded(ImageSet):
    """Uploads of which some are already decoded. It answers as if they were read just now."""

    decoded: Sequence[Decoded | None] = ()

    def read(self, row: int) -> Shaped | str:
        if (decoded := self.decoded[row]) is None:
            return super().read(row)
        return SEVERAL_FRAMES if isinstance(decoded, list) else decoded

    def frames(self, row: int) -> list[Shaped]:
        return decoded if isinstance(decoded := self.decoded[row], list) else super().frames(row)


class Batcher:
    """Judges whatever is waiting as one batch. It never waits for a batch to fill up."""

    def __init__(self, guard: Guard, on_judged: Callable[[list[Row]], None]) -> None:
        self._guard, self._on_judged = guard, on_judged
        self._classifier = judge_of(guard).scorer.classifier
        self._to_decode: FairQueue[_Image] = FairQueue()
        self._to_judge: FairQueue[_Image] = FairQueue()

    async def rows(self, files: list[File]) -> list[Row]:
        """A row for each file of one request, in order."""
        images = [_Image(file, asyncio.get_running_loop().create_future()) for file in files]
        costs = [(image, image.cost) for image in images]
        self._to_decode.put([(image, cost) for image, cost in costs if cost > LARGE_IMAGE_COST])
        self._to_judge.put([(image, cost) for image, cost in costs if cost <= LARGE_IMAGE_COST])
        return await asyncio.gather(*(image.answer for image in images))

    async def run(self) -> None:
        """Work until cancelled."""
        decoders = min(MOST_DECODERS, os.cpu_count() or 1)
        # One thread judges, since PyTorch keeps a thread pool for each thread that calls it.
        with ThreadPoolExecutor(1) as judge, ThreadPoolExecutor(decoders) as pool:
            decoding = [self._keep_decoding(pool) for _ in range(decoders)]
            await asyncio.gather(self._keep_judging(judge), *decoding)

    async def _keep_decoding(self, pool: ThreadPoolExecutor) -> None:
        loop, previous = asyncio.get_running_loop(), None
        while True:
            image = await self._to_decode.get()
            try:
                image.decoded = await loop.run_in_executor(pool, self._decode, image)
            except Exception as error:  # Later requests may still succeed.
                image.fail(error)
                continue
            self._to_judge.put([(image, image.cost)])
            # Stay at most two images ahead of judging, or decoded images would fill the memory.
            if previous is not None:
                await asyncio.wait([previous])
            previous = image.answer

    async def _keep_judging(self, thread: ThreadPoolExecutor) -> None:
        loop, budget = asyncio.get_running_loop(), float(MIN_BATCH_COST)
        while True:
            batch = [await self._to_judge.get()]
            cost, most = batch[0].cost, self._classifier.batch_size
            while not self._to_judge.empty() and cost < budget and len(batch) < most:
                batch.append(await self._to_judge.get())
                cost += batch[-1].cost
            began = monotonic()
            try:
                rows = await loop.run_in_executor(thread, self._judge, batch)
            except Exception as error:  # The model failed, but later requests may still succeed.
                for image in batch:
                    image.fail(error)
                continue
            budget = max(MIN_BATCH_COST, cost * BATCH_SECONDS / max(monotonic() - began, 1e-3))
            self._on_judged(rows)
            for image, row in zip(batch, rows, strict=True):
                if not image.answer.done():
                    image.answer.set_result(row)

    def _decode(self, image: _Image) -> Decoded:
        images = self._image_set([image])
        if (still := images.read(0)) != SEVERAL_FRAMES:
            return still
        try:
            return images.frames(0)
        except ValueError as error:
            return str(error)

    def _judge(self, batch: list[_Image]) -> list[Row]:
        return list(chain(*batch_rows(judge_of(self._guard), self._image_set(batch))))

    def _image_set(self, batch: list[_Image]) -> ImageSet:
        uploads = Uploads([(image.file.name, image.file.content) for image in batch])
        images = self._classifier.images(uploads)
        return _PartlyDecoded(**vars(images), decoded=[image.decoded for image in batch])
