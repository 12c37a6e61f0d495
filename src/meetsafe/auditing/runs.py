"""Work in cells that are stored as they finish, so that it can be resumed."""

import hashlib
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from meetsafe import __version__
from meetsafe.data.images import ImageSet
from meetsafe.support.feedback import progress
from meetsafe.support.storage import PathLike, read_file, write_file
from meetsafe.team import Team

KIND, VERSION = "cell", 1

Cell = dict[str, Tensor]


class Run:
    """A cell's file is named by a hash of all that decides its result: `shared` and its settings.

    With no folder, nothing is stored.
    """

    def __init__(
        self, folder: PathLike | None, shared: Mapping[str, Any], seed: int, team: Team
    ) -> None:
        self.folder = None if folder is None else Path(folder)
        self.shared, self.seed = {"release": __version__, **shared}, seed
        self.team = team
        self._files: list[Path] = []

    def path_for(self, settings: Mapping[str, Any]) -> Path:
        """Where the result of these settings is kept, be it a cell or a file of another kind."""
        assert self.folder is not None
        name = _digest({**self.shared, **settings, "seed": self.seed})[:24]
        return self.folder / f"{name}.safetensors"

    def cell(self, settings: Mapping[str, Any], compute: Callable[[int], Cell]) -> Cell:
        """The stored result, or that of `compute(seed)`, with a seed of this cell's own."""
        settings = {**settings, "seed": self.seed}
        seed = int(_digest(settings)[:15], 16)
        if self.folder is None:
            return compute(seed)
        self._files.append(path := self.path_for(settings))
        # A missing or damaged cell is simply made again.
        with suppress(ValueError):
            return read_file(path, KIND, VERSION)[1]
        result = compute(seed)
        write_file(path, KIND, VERSION, settings, result)
        return result

    def over_batches(
        self,
        description: str,
        images: ImageSet,
        settings: Mapping[str, Any],
        compute: Callable[[ImageSet, int], Cell],
    ) -> Cell:
        """A cell for each batch, shared among the team and joined."""
        with progress(description, len(images)) as advance:

            def work(numbered: tuple[int, ImageSet]) -> Cell:
                number, batch = numbered
                cell = self.cell({"batch": number, **settings}, partial(compute, batch))
                advance(self.team.size * len(batch))
                return cell

            cells = self.team.share(work, list(enumerate(images.split())))
        return {key: torch.cat([cell[key] for cell in cells]) for key in cells[0]}

    def discard(self) -> None:
        """Remove this run's cells, and the folder if nothing else is in it."""
        for path in self._files:
            path.unlink(missing_ok=True)
        if self.folder is not None:
            with suppress(OSError):
                self.folder.rmdir()


def _digest(settings: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()
