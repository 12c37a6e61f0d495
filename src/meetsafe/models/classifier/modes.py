"""The global and per-module state that must be set while a model runs."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import nn

from meetsafe.models.classifier.precision import switch_off_tf32

# Modes, hooks and the random state belong to the module or the process, so passes take turns.
running = threading.RLock()
if hasattr(os, "register_at_fork"):
    # A fork waits for the pass in progress. Otherwise the child would inherit a held lock.
    os.register_at_fork(
        before=running.acquire, after_in_parent=running.release, after_in_child=running.release
    )


# There is an entry for each open `full_float32`. Only the first has anything to undo.
_undo: list[Callable[[], None]] = []


@contextmanager
def full_float32() -> Iterator[None]:
    """Turn off TF32. Its flags are the process's, so the last thread to leave restores them."""
    with running:
        _undo.append((lambda: None) if _undo else switch_off_tf32())
    try:
        yield
    finally:
        with running:
            _undo.pop()()


@contextmanager
def plain_mode() -> Iterator[None]:
    """Turn off gradients, inference mode, autocast and TF32, whatever the caller has turned on."""
    with (
        full_float32(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False) if torch.cuda.is_available() else nullcontext(),
        torch.autocast("mps", enabled=False) if torch.mps.is_available() else nullcontext(),
    ):
        yield


@contextmanager
def eval_mode(network: nn.Module) -> Iterator[None]:
    """Put the network in eval mode, and restore each submodule's own mode afterwards."""
    with running:
        # `train()` would overwrite a mix of modes on the way back, so flags are set one by one.
        training = [module for module in network.modules() if module.training]
        try:
            for module in training:
                module.training = False
            yield
        finally:
            for module in training:
                module.training = True
