"""Turning a model's name into the model."""

import copy
import os
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from meetsafe.models.checkpoints import KIND as CHECKPOINT
from meetsafe.models.checkpoints import from_checkpoint
from meetsafe.models.exported import from_export
from meetsafe.models.hubs import from_hub, is_hub_name
from meetsafe.models.model import Model
from meetsafe.models.user_code import Neighbours, imported
from meetsafe.models.weights import load_weights
from meetsafe.support.feedback import first_line
from meetsafe.support.ownership import in_command
from meetsafe.support.storage import PathLike, kind_of

ModelLike = nn.Module | Model | PathLike

FORMS = "timm:NAME, hf:NAME, torchvision:NAME, file.py:function, file.pt2 or a checkpoint"


def runs_no_code(name: str) -> bool:
    """Whether loading this name runs no code of the user's, so that a guard file may ask for it."""
    return is_hub_name(name) or kind_of(name) == CHECKPOINT


def chosen_device(device: str | torch.device | None) -> torch.device:
    """Return the named device, or by default a GPU if there is one."""
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"device {device} is not available: {first_line(error)}") from error


def _from_code(path: Path, function: str) -> Model:
    with imported(path) as code:
        module = getattr(code, function)()
    if not isinstance(module, nn.Module):
        raise ValueError(f"{path}:{function} returned {type(module).__name__}, not an nn.Module")
    return Model(module, neighbours=Neighbours(path.resolve().parent))


def _from_name(name: str, weights: Path | None, device: torch.device) -> Model:
    if weights is not None and kind_of(weights) == CHECKPOINT:
        bare = _from_name(name, None, device)
        return replace(from_checkpoint(weights, bare.module), neighbours=bare.neighbours)
    if is_hub_name(name):
        return from_hub(name, weights)
    file, _, function = name.rpartition(":")
    # This is checked first, so that a checkpoint named like a Python file is never run as code.
    if kind_of(name) == CHECKPOINT:
        model = from_checkpoint(Path(name))
    elif file.lower().endswith(".py"):
        model = _from_code(Path(file), function)
    elif name.lower().endswith(".pt2"):
        if not Path(name).is_file():
            raise ValueError(f"{name}: no such file")
        model = from_export(Path(name), device)
    elif name.lower().endswith(".safetensors") and kind_of(name) is None:
        model = from_checkpoint(Path(name))  # It fails, and says what is wrong with the file.
    else:
        hint = "; give a weights file with --weights, beside its architecture"
        raise ValueError(f"{name} is not a model name; use {FORMS}{hint * Path(name).is_file()}")
    if weights is not None:
        load_weights(model.module, weights)
        return replace(model, name=None)
    return model


def resolve_model(
    model: ModelLike, weights: PathLike | None = None, device: str | torch.device | None = None
) -> Model:
    """Load a named model onto `device`, by default a GPU if there is one. A module is not moved."""
    if isinstance(model, nn.Module | Model):
        if weights is not None or device is not None:
            raise ValueError("weights= and device= go with a model name; set up a module yourself")
        given = replace(model, private=False) if isinstance(model, Model) else Model(model)
        if any(weight.is_inference() for weight in given.module.parameters()):
            # Autograd refuses weights that were made in inference mode, but not their copies.
            with torch.inference_mode(False):
                return replace(given, module=copy.deepcopy(given.module))
        return given
    if not isinstance(model, str | os.PathLike):
        raise ValueError(
            f"model must be an nn.Module or one of {FORMS}, not {type(model).__name__}"
        )
    device = chosen_device(device)
    # Weights made in inference mode could not be attacked.
    with torch.inference_mode(False):
        loaded = _from_name(os.fspath(model), None if weights is None else Path(weights), device)
        loaded.module.to(device)
    # A user's function may return a module that the rest of their program holds too.
    return replace(loaded, private=loaded.neighbours is None or in_command.get())
