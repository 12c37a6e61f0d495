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
from meetsafe.models.file_kinds import hub_name_of, is_torchscript, refuse_foreign
from meetsafe.models.hubs import from_hub, is_hub_name
from meetsafe.models.model import Model
from meetsafe.models.scripted import from_torchscript
from meetsafe.models.user_code import Neighbours, imported
from meetsafe.models.weights import load_weights
from meetsafe.support.feedback import first_line, needing_extra
from meetsafe.support.ownership import in_command
from meetsafe.support.storage import PathLike, kind_of

ModelLike = nn.Module | Model | PathLike

FORMS = (
    "timm:NAME, hf:NAME, torchvision:NAME, file.py:function, a save_pretrained folder, or an ONNX, "
    ".pt2, TorchScript or checkpoint file"
)


def runs_no_code(name: str) -> bool:
    """Whether loading this name runs no code of the user's, so that a guard file may ask for it."""
    is_onnx = _is_onnx(name) and os.path.isfile(name)  # noqa: PTH113 (the name may be too long)
    return is_hub_name(name) or kind_of(name) == CHECKPOINT or is_onnx


def _is_onnx(name: str) -> bool:
    return name.lower().endswith(".onnx")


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
    if weights is not None and _is_onnx(name) and not is_hub_name(name):
        raise ValueError(f"{name} holds its own weights; leave out weights= (--weights)")
    if weights is not None and kind_of(weights) == CHECKPOINT:
        bare = _from_name(name, None, device)
        tuned = replace(from_checkpoint(weights, bare.module), neighbours=bare.neighbours)
        return replace(tuned, name=bare.name, weights=bare.name and str(weights.resolve()))
    if is_hub_name(name):
        return from_hub(name, weights)
    if os.path.isdir(name):  # noqa: PTH112 (pathlib raises on a name that is too long)
        refuse_foreign(Path(name))
        return from_hub(hub_name_of(Path(name)), weights)
    model = _from_file(name, device)
    if weights is None:
        return model
    load_weights(model.module, weights)
    return replace(model, name=None)


def _from_file(name: str, device: torch.device) -> Model:
    path, (file, _, function) = Path(name), name.rpartition(":")
    # A guard file may name the first two kinds, so no such name may reach a loader that runs code.
    if kind_of(name) == CHECKPOINT:
        return from_checkpoint(path)
    if name.lower().endswith((".onnx", ".pt2")) and not path.is_file():
        raise ValueError(f"{name}: no such file")
    if _is_onnx(name):
        with needing_extra("onnx"):
            from meetsafe.models.onnx.loading import from_onnx
        return from_onnx(path)
    if file.lower().endswith(".py"):
        return _from_code(Path(file), function)
    if name.lower().endswith(".pt2"):
        return from_export(path, device)
    if name.lower().endswith(".safetensors") and kind_of(name) is None:
        return from_checkpoint(path)  # It fails, and says what is wrong with the file.
    if is_torchscript(path):
        return from_torchscript(path, device)
    refuse_foreign(path)
    if not os.path.isfile(name):  # noqa: PTH113 (pathlib raises on a name that is too long)
        raise ValueError(f"{name} is not a model name, and no such file exists; use {FORMS}")
    if path.with_name("config.json").is_file():
        raise ValueError(f"{name} is not a model name; give its folder, {path.resolve().parent}")
    raise ValueError(
        f"{name} is not a model name; if it holds weights, name their architecture (such as "
        f"timm:resnet18 or file.py:function) and add --weights {name}. A model is {FORMS}"
    )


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
