"""Checkpoints that `train` and `harden` write. docs/formats.md describes the layout."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from meetsafe.bayes import convert
from meetsafe.data.geometry import Geometry
from meetsafe.models.architectures import Blueprint, Network
from meetsafe.models.fine_tuned import FineTuned
from meetsafe.models.hubs import from_hub, is_hub_name
from meetsafe.models.model import Model
from meetsafe.models.weights import resize_heads
from meetsafe.support.feedback import first_line, warn
from meetsafe.support.storage import PathLike, read_file, write_file

KIND, VERSION = "checkpoint", 2
PLAIN_FIELDS = ("hub_name", "bayesian", "mean", "std", "class_names", "job", "step", "steps")


@dataclass(frozen=True)
class Checkpoint:
    """A network's weights and description, at some step of its training.

    The network is built from `blueprint`, or else from `hub_name`, or else by the user's code.
    `bayesian` gives the posterior and the prior of each Bayesian layer. `job` holds the facts that
    identify the training job. `optimiser` holds what resuming needs, and is empty once finished.
    """

    blueprint: Blueprint | None
    hub_name: str | None
    bayesian: dict[str, list[str]]
    geometry: Geometry
    mean: list[float] | None
    std: list[float] | None
    class_names: list[str] | None
    job: dict[str, Any]
    step: int
    steps: int
    weights: dict[str, Tensor]
    optimiser: dict[str, Tensor]
    trained_on: Tensor

    def save(self, path: PathLike) -> None:
        header = {
            "blueprint": self.blueprint and asdict(self.blueprint),
            "geometry": asdict(self.geometry),
            **{name: getattr(self, name) for name in PLAIN_FIELDS},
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
        header["blueprint"] = header["blueprint"] and Blueprint(**header["blueprint"])
        if "geometry" not in (job := header["job"]):
            # In older checkpoints, these facts are in the header but not in the job. A sentinel's
            # mean and std are its own, and say nothing of the model's.
            tuned = ["hub_name", "mean", "std"] if job.pop("input", None) is None else []
            job |= {name: header[name] for name in ["class_names", "geometry", *tuned]}
        if "hardening" in job:  # Format 1 had neither.
            job["hardening"] = {"backbone": None, "harmless": []} | job["hardening"]
        header["geometry"] = Geometry(**header["geometry"])
        return cls(**header, trained_on=tensors["trained_on"])

    def network(self, bare: nn.Module | None = None) -> nn.Module:
        """Build the stored network. `bare` is its architecture, if the user's code built that."""
        if bare is None and self.blueprint is not None and self.blueprint.size:
            bare = FineTuned(self.blueprint)
        if bare is None and self.blueprint is not None:
            # The meta device skips drawing and allocating weights that would be replaced.
            with torch.device("meta"):
                network = self._converted(Network(self.blueprint))
            network.load_state_dict(self.weights, assign=True)
            return network
        network = self._converted(self._from_hub() if bare is None else bare)
        network.load_state_dict(self.weights)
        return network

    def _from_hub(self) -> nn.Module:
        if self.hub_name is None or not is_hub_name(self.hub_name):
            raise ValueError("it needs its model's code: name that, and give this with --weights")
        module = from_hub(self.hub_name).module
        # The model may have been given a head for other classes.
        resize_heads(module, self.weights)
        return module

    def _converted(self, network: nn.Module) -> nn.Module:
        for posterior, prior in sorted(set(map(tuple, self.bayesian.values()))):
            names = [name for name, kind in self.bayesian.items() if kind == [posterior, prior]]
            network = convert(network, names, posterior=posterior, prior=prior)
        return network


def from_checkpoint(path: Path, bare: nn.Module | None = None) -> Model:
    """Open a checkpoint as a model. `bare` is as for `Checkpoint.network`."""
    try:
        checkpoint = Checkpoint.load(path)
    except (KeyError, TypeError) as error:
        raise ValueError(f"{path}: this release cannot use it: {first_line(error)}") from error
    try:
        network = checkpoint.network(bare).eval()
    except (ValueError, RuntimeError) as error:
        raise ValueError(f"{path}: cannot be loaded: {first_line(error)}") from error
    if checkpoint.step < checkpoint.steps:
        warn(f"{path}: training stopped at step {checkpoint.step:,} of {checkpoint.steps:,}")
    model = Model(
        network,
        str(path.resolve()),
        checkpoint.geometry,
        checkpoint.mean,
        checkpoint.std,
        checkpoint.class_names,
        checkpoint.trained_on,
        smoothing=checkpoint.job.get("hardening", {}).get("smoothing", 0.0),
    )
    if bare is not None:
        return replace(model, name=None)
    return replace(model, blueprint=checkpoint.blueprint, hub_name=checkpoint.hub_name)
