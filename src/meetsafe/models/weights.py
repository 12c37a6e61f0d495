"""Weights files, in the forms that training scripts leave them."""

import pickle
import zipfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from meetsafe.models.file_kinds import is_torchscript, refuse_foreign
from meetsafe.models.pickles import tensors_in
from meetsafe.support.feedback import first_line, short_list
from meetsafe.support.storage import kind_of

State = dict[str, Tensor]

USUAL_KEYS = ("state_dict", "model_state_dict", "model", "net")
MAX_NESTING = 3


def is_safetensors(path: Path) -> bool:
    """Whether this file is read as safetensors, and so never as a pickle."""
    return path.suffix.lower() == ".safetensors" or kind_of(path) is not None


def _unpickled(path: Path) -> Any:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        if not zipfile.is_zipfile(path):
            raise
    return tensors_in(path, MAX_NESTING + 1)


def _read(path: Path) -> Any:
    refuse_foreign(path)
    if path.suffix.lower() in {".onnx", ".pt2"} or is_torchscript(path):
        raise ValueError(f"{path}: this is a whole model; give it as the model, with no weights")
    if not path.is_file():
        raise ValueError(f"{path}: no such weights file")
    if path.stat().st_size == 0:
        raise ValueError(f"{path}: the weights file is empty")
    try:
        return load_file(path) if is_safetensors(path) else _unpickled(path)
    except pickle.UnpicklingError:
        raise ValueError(
            f"{path}: holds something other than tensors, and loading that could run code; save "
            "model.state_dict() on its own"
        ) from None
    except Exception as error:  # torch.load and safetensors raise many kinds for a damaged file.
        raise ValueError(f"{path}: cut short, or not weights: {first_line(error)}") from error


def _nested_states(content: Any, place: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], State]]:
    if isinstance(content, Mapping) and len(place) <= MAX_NESTING:
        state = {k: v for k, v in content.items() if isinstance(k, str) and isinstance(v, Tensor)}
        if state:
            yield place, state
        for key, value in content.items():
            yield from _nested_states(value, (*place, str(key)))


def _bare_key(key: str) -> str:
    """Return a key without what DataParallel and torch.compile add."""
    return ".".join(part for part in key.split(".") if part not in {"module", "_orig_mod"})


def _renamed(state: State, wanted: Mapping[str, Any]) -> State:
    """Rename the state to the module's keys. Training wrappers add a prefix such as `model.`."""
    own = {_bare_key(key): key for key in wanted}
    bare = {_bare_key(key): value for key, value in state.items()}
    starts = {key[: i + 1] for key in bare for i, mark in enumerate(key) if mark == "."}
    prefixes = ["", *sorted(starts, key=lambda start: (start.count("."), start))]
    prefix = max(prefixes, key=lambda p: sum(p + key in bare for key in own))
    kept = {key.removeprefix(prefix): bare[key] for key in bare if key.startswith(prefix)}
    return {own.get(key, key): value for key, value in kept.items()}


def read_weights(path: Path, module: nn.Module) -> State:
    """Return the state in the file that best matches the module, on the CPU. No code is run."""
    wanted = module.state_dict()
    states = {place: _renamed(state, wanted) for place, state in _nested_states(_read(path), ())}
    if not states:
        raise ValueError(f"{path}: holds no named tensors; save model.state_dict()")
    matches = {place: len(state.keys() & wanted.keys()) for place, state in states.items()}
    best = [place for place in states if matches[place] == max(matches.values())]
    usual = [place for place in best if not place or place[-1] in USUAL_KEYS]
    if len(best) > 1 and len(usual) != 1 and matches[best[0]]:
        raise ValueError(
            f"{path}: holds several sets of weights ({short_list('.'.join(p) for p in best)}); "
            "save the one you serve on its own"
        )
    return states[(usual or best)[0]]


def resize_heads(module: nn.Module, state: State) -> None:
    """Give each layer as many outputs as it has in `state`, as fine-tuning on other classes did."""
    for name, layer in module.named_modules():
        stored = state.get(f"{name}.weight")
        if stored is None or not isinstance(layer, nn.Linear | nn.Conv2d):
            continue
        if stored.shape != layer.weight.shape and stored.shape[1:] == layer.weight.shape[1:]:
            layer.weight = nn.Parameter(layer.weight.new_zeros(stored.shape))
            if layer.bias is not None:
                layer.bias = nn.Parameter(layer.bias.new_zeros(len(stored)))
            width = "out_features" if isinstance(layer, nn.Linear) else "out_channels"
            setattr(layer, width, len(stored))


def refuse_misfits(path: Path, **mismatches: Collection[str]) -> None:
    """Raise a ValueError that lists the keys under each kind of mismatch, if there are any."""
    found = [f"{k.replace('_', ' ')}: {short_list(keys)}" for k, keys in mismatches.items() if keys]
    if found:
        raise ValueError(f"{path}: these weights do not fit the model; {'; '.join(found)}")


def load_weights(module: nn.Module, path: Path, state: State | None = None) -> None:
    """Load a weights file, or the `state` that was already read from it, into the module."""
    state, wanted = state or read_weights(path, module), module.state_dict()
    # Old checkpoints lack this counter, which plays no part in a prediction.
    state = {k: v for k, v in wanted.items() if k.endswith("num_batches_tracked")} | state
    refuse_misfits(
        path,
        missing=[key for key in wanted if key not in state],
        unexpected=[key for key in state if key not in wanted],
        wrong_shape=[k for k in state if k in wanted and state[k].shape != wanted[k].shape],
    )
    module.load_state_dict(state)
