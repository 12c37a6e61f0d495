"""Resumable work. A job is split into parts ("cells"), and each is stored when it finishes."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from meetsafe import __version__
from meetsafe.data.images import ImageSet
from meetsafe.support.feedback import progress
from meetsafe.support.storage import PathLike, check_writable, kind_of, read_file, write_file
from meetsafe.team import Team

KIND, VERSION = "cell", 1

Cell = dict[str, Tensor]


def joined(cells: Sequence[Cell]) -> Cell:
    """Concatenate the cells of consecutive batches."""
    return {key: torch.cat([cell[key] for cell in cells]) for key in cells[0]}


class Run:
    """The stored cells of one job.

    A cell's file is named by a hash of everything that affects its result, so a rerun finds it
    again and a different job does not.

    Args:
        folder: Where to store cells. With None, nothing is stored.
        shared: The settings that affect every cell.
        seed: The seed from which each cell's own seed is derived.
        team: The processes that share the work.
    """

    def __init__(
        self, folder: PathLike | None, shared: Mapping[str, Any], seed: int, team: Team
    ) -> None:
        self.folder = None if folder is None else Path(folder)
        if self.folder is not None:
            check_writable(self.folder)
        self.shared, self.seed = {"release": __version__, **shared}, seed
        self.team = team
        self._files: set[Path] = set()

    def path_for(self, settings: Mapping[str, Any]) -> Path:
        """Return the path for the result of these settings: a cell, a model or a guard."""
        assert self.folder is not None
        name = _digest({**self.shared, **settings, "seed": self.seed})[:24]
        return self.folder / f"{name}.safetensors"

    def cell(self, settings: Mapping[str, Any], compute: Callable[[int], Cell]) -> Cell:
        """Return the stored result, or else store and return that of `compute(seed)`."""
        settings = {**settings, "seed": self.seed}
        seed = int(_digest(settings)[:15], 16)
        if self.folder is None:
            return compute(seed)
        self._files.add(path := self.path_for(settings))
        # A missing or damaged cell is simply made again.
        with suppress(ValueError):
            return read_file(path, KIND, VERSION)[1]
        result = compute(seed)
        if path.exists() and kind_of(path) != KIND:
            # The hash in its name shows that it is a damaged cell, not a user's file.
            path.unlink(missing_ok=True)
        write_file(path, KIND, VERSION, settings, result)
        return result

    def over_batches(
        self,
        description: str,
        images: ImageSet,
        settings: Mapping[str, Any],
        compute: Callable[[ImageSet, int], Cell],
    ) -> Cell:
        """Compute one cell for each batch, on all processes, and concatenate the results."""
        with progress(description, len(images)) as advance:

            def work(numbered: tuple[int, ImageSet]) -> Cell:
                number, batch = numbered
                cell = self.cell({"batch": number, **settings}, partial(compute, batch))
                advance(self.team.size * len(batch))
                return cell

            return joined(self.team.share(work, list(enumerate(images.split()))))

    def finish(self) -> None:
        """Tell every process of the others' cells, so that any one of them can discard them all."""
        self._files.update(*self.team.gather(self._files))

    def discard(self) -> None:
        """Remove this run's cells, and the folder if nothing else is in it."""
        for path in self._files:
            path.unlink(missing_ok=True)
        if self.folder is not None:
            with suppress(OSError):
                self.folder.rmdir()


def _digest(settings: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()
