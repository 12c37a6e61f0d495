"""Models saved with `torch.jit.save`."""

import warnings
from pathlib import Path

import torch

from meetsafe.models.model import Model
from meetsafe.support.feedback import first_line


def from_torchscript(path: Path, device: torch.device) -> Model:
    """Load the file's model on `device`. A frozen model has no weights to move, so it stays put."""
    try:
        # PyTorch warns that TorchScript is deprecated.
        with warnings.catch_warnings(action="ignore"):
            module = torch.jit.load(path, map_location="cpu")
            if device.type != "cpu" and list(module.parameters()):
                # Unlike `to`, this also moves the constants that tracing recorded.
                module = torch.jit.load(path, map_location=device)
    except Exception as error:  # The loader raises many kinds for a damaged file.
        raise ValueError(f"{path}: TorchScript cannot load it: {first_line(error)}") from error
    return Model(module.eval())
