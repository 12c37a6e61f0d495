"""Models saved with `torch.export.save`."""

import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from meetsafe.data.geometry import Geometry
from meetsafe.feedback import first_line
from meetsafe.models.model import Model


class AnyBatchSize(nn.Module):
    """Runs a program on batches of the sizes it was exported for, padding the last."""

    def __init__(self, program: nn.Module, smallest: int, largest: int | None) -> None:
        super().__init__()
        self.program, self.smallest, self.largest = program, smallest, largest

    def forward(self, images: Tensor) -> Any:
        outputs = [self._padded(chunk) for chunk in images.split(self.largest or len(images))]
        return tree_map(lambda *parts: torch.cat(parts), *outputs)

    def _padded(self, images: Tensor) -> Any:
        padding = images[:1].expand(max(0, self.smallest - len(images)), -1, -1, -1)
        output = self.program(torch.cat([images, padding]))
        return tree_map(lambda part: torch.atleast_1d(part)[: len(images)], output)


def from_export(path: Path) -> Model:
    if not zipfile.is_zipfile(path):
        raise ValueError(f"{path}: empty, cut short, or not a torch.export archive")
    try:
        with warnings.catch_warnings():
            # PyTorch warns of its own internals while it loads.
            warnings.simplefilter("ignore")
            program = torch.export.load(path)
            # The flat graph calls no submodules, which would leave no layers to tap.
            module = torch.export.unflatten(program)
    except Exception as error:  # The loader raises many kinds for a foreign archive.
        raise ValueError(f"{path}: not a torch.export archive: {first_line(error)}") from error
    inputs = program.graph_signature.user_inputs
    shapes = [node.meta["val"].shape for node in program.graph.nodes if node.name in inputs]
    if len(shapes) != 1 or len(shapes[0]) != 4:
        raise ValueError(f"{path}: expected one input shaped (N, C, H, W), got {shapes}")
    batch, *shape = shapes[0]
    geometry = Geometry(*shape) if all(isinstance(side, int) for side in shape) else None
    if isinstance(batch, int):
        return Model(AnyBatchSize(module, batch, batch), geometry=geometry)
    limits = program.range_constraints[batch.node.expr]
    largest = int(limits.upper) if limits.upper.is_Integer else None
    return Model(AnyBatchSize(module, int(limits.lower), largest), geometry=geometry)
