"""Models saved with `torch.export.save`."""

import warnings
import zipfile
from pathlib import Path

import torch
from torch.export.passes import move_to_device_pass

from meetsafe.data.geometry import Geometry
from meetsafe.models.model import ANY_BATCH, Model
from meetsafe.support.feedback import first_line


def from_export(path: Path, device: torch.device) -> Model:
    """Load the archive's model on `device`, including the tensors that its graph creates."""
    if not zipfile.is_zipfile(path):
        raise ValueError(f"{path}: empty, cut short, or not a torch.export archive")
    try:
        with warnings.catch_warnings():
            # PyTorch warns of its own internals while it loads.
            warnings.simplefilter("ignore")
            program = move_to_device_pass(torch.export.load(path), device)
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
        return Model(module, geometry=geometry, batch_limits=(batch, batch))
    limits = program.range_constraints[batch.node.expr]
    largest = int(limits.upper) if limits.upper.is_Integer else ANY_BATCH
    return Model(module, geometry=geometry, batch_limits=(int(limits.lower), largest))
