"""Checkpoints that `train` writes. docs/formats.md describes the layout."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from meetsafe.data.geometry import Geometry
from meetsafe.feedback import first_line, warn
from meetsafe.models.architectures import Blueprint, Network
from meetsafe.models.model import Model
from meetsafe.storage import PathLike, read_file, write_file

KIND, VERSION = "checkpoint", 1


@dataclass(frozen=True)
class Checkpoint:
    """`job` says what is being trained, on what. `optimiser` is kept until it is finished."""

    blueprint: Blueprint
    geometry: Geometry
    class_names: list[str] | None
    job: dict[str, Any]
    step: int
    steps: int
    weights: dict[str, Tensor]
    optimiser: dict[str, Tensor]
    trained_on: Tensor

    def save(self, path: PathLike) -> None:
        header = {
            "blueprint": asdict(self.blueprint),
            "geometry": asdict(self.geometry),
            **{name: getattr(self, name) for name in ("class_names", "job", "step", "steps")},
        }
        groups = {"weights": self.weights, "optimiser": self.optimiser}
        tensors = {f"{g}.{k}": v for g, group in groups.items() for k, v in group.items()}
        write_file(path, KIND, VERSION, header, tensors | {"trained_on": self.trained_on})

    @classmethod
    def load(cls, path: PathLike) -> Self:
        header, tensors = read_file(path, KIND, VERSION)
        for group in ("weights", "optimiser"):
            own = (name for name in tensors if name.startswith(f"{group}."))
            header[group] = {name.partition(".")[2]: tensors[name] for name in own}
        header["blueprint"] = Blueprint(**header["blueprint"])
        header["geometry"] = Geometry(**header["geometry"])
        return cls(**header, trained_on=tensors["trained_on"])

    def network(self) -> Network:
        # On no device, so that nothing is drawn or allocated but the stored weights.
        with torch.device("meta"):
            network = Network(self.blueprint)
        network.load_state_dict(self.weights, assign=True)
        return network


def from_checkpoint(path: Path) -> Model:
    try:
        checkpoint = Checkpoint.load(path)
        network = checkpoint.network().eval()
    except (KeyError, TypeError, RuntimeError) as error:
        raise ValueError(f"{path}: this release cannot use it: {first_line(error)}") from error
    if checkpoint.step < checkpoint.steps:
        warn(f"{path}: training stopped at step {checkpoint.step:,} of {checkpoint.steps:,}")
    return Model(
        network,
        str(path.resolve()),
        checkpoint.geometry,
        class_names=checkpoint.class_names,
        trained_on=checkpoint.trained_on,
    )
