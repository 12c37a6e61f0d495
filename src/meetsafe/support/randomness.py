"""Seeding the draws that a model makes for itself."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

CPU = torch.device("cpu")


@contextmanager
def seeded(seed: int, device: torch.device = CPU) -> Iterator[None]:
    """Seed the CPU and this device, and put the caller's random state back afterwards."""
    gpus = [torch.empty(0, device=device).device.index] if device.type == "cuda" else []
    is_mps = device.type == "mps"
    with torch.random.fork_rng([0] if is_mps else gpus, device_type="mps" if is_mps else "cuda"):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.cuda.default_generators[gpu].manual_seed(seed)
        if is_mps:
            torch.mps.manual_seed(seed)
        yield
