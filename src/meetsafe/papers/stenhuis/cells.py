"""The contest between the detectors on one model, and that model's own figures."""

from dataclasses import asdict
from pathlib import Path

import torch

from meetsafe.attacks.budget import Budget
from meetsafe.auditing.outcomes import dead_gradients
from meetsafe.auditing.runs import Cell
from meetsafe.comparing.cells import Method
from meetsafe.comparing.contest import Contest, Data, Verdicts
from meetsafe.data.distinct import UniqueImages
from meetsafe.data.labels import find_labels
from meetsafe.detection.fitting_set import FittingSet
from meetsafe.detection.signals.hidden_units import layer_utilities
from meetsafe.guard.split import unseen_by
from meetsafe.ops.margins import margin
from meetsafe.ops.utility import unit_utility
from meetsafe.papers.base import ALARM_RATE, Reproduction, Trained
from meetsafe.papers.stenhuis.methods import entrants, grey_box
from meetsafe.papers.stenhuis.scales import Scale, Setup
from meetsafe.training.recipe import Recipe, radius_in_pixels

PROFILED_IMAGES, PROFILED_UNITS = 256, 500


def checkpoint(job: Reproduction[Scale], setup: Setup) -> Path:
    recipe = asdict(job.scale.recipe(setup, job.seed))
    return job.run.path_for({"recipe": recipe, "data": setup.data, "scale": job.scale.name})


class Cells(Contest):
    """Detectors are fitted on some of the test images, and evaluated on the others."""

    def __init__(self, job: Reproduction[Scale], setup: Setup) -> None:
        test, scale = job.data(setup.data, "test"), job.scale
        model = job.load(job.trained.get(setup) or Trained(checkpoint(job, setup)), test.source)
        if (labels := find_labels(test.source, test.labels, model.classes)) is None:
            raise ValueError(f"the test images of {setup.data} have no labels")
        # They are shuffled, because the writers of MNIST's test set change half way through.
        unseen = unseen_by(UniqueImages.of(model.images(test.source), job.seed), [model])
        fitting, rest = unseen[: scale.fitted], unseen[scale.fitted :][: scale.clean]
        if len(rest) == 0:
            raise ValueError(
                f"{setup.data} has only {len(unseen):,} test images, and none is left after "
                "fitting; lower --fitted"
            )
        self.scale, self.last_stage = scale, model.description.last_feature_map
        data = Data(fitting, rest, labels.indices[rest.images.rows])
        chosen = entrants(setup, self.last_stage, scale.detectors)
        super().__init__(job.run, model, data, chosen, ALARM_RATE)
        self.rows = torch.arange(len(rest))
        std = torch.cat(list(fitting.images[:PROFILED_IMAGES])).std((0, 2, 3))
        # Rounding keeps the cells' names the same on every machine.
        radius = round(radius_in_pixels(Recipe.radius, scale.space, std), 3)
        # The paper's attacks are not rounded to 8 bits.
        self.budget = Budget("l2", radius, quantised=False)

    def profile(self) -> Cell:
        """Return the model's own figures: its zero gradients, layer utilities and Z-scores."""
        return self.cell({"cell": "model", "count": self.scale.attacked}, self._profile)

    def grey_box(self) -> dict[str, Verdicts]:
        """Return each detector's verdicts on the clean images, and on the attacks on the model."""
        usual_margin = round(float(self.profile()["usual_margin"]), 2)
        methods = grey_box(self.scale, self.budget, self.classifier.geometry, usual_margin)
        rows = self.rows[: self.scale.attacked]
        return self.verdicts(self.attacked(methods, rows), rows)

    def white_box(self, name: str) -> Verdicts:
        """Return a detector's verdicts on the attacks that are aimed at it."""
        attacks = {"cw-white": self.scale.white_cw, "adaptive": self.scale.adaptive}
        rows = self.rows[: self.scale.white_box]
        return {
            title: self.evade(name, Method(attack, self.budget), rows, keep_images=False)
            for title, attack in attacks.items()
        }

    def _profile(self, seed: int) -> Cell:
        classifier, stage = self.classifier, self.last_stage
        generator = torch.Generator().manual_seed(seed)
        fitting = FittingSet(classifier, self.data.fitting.images[:PROFILED_IMAGES], generator)
        margins = [margin(trace.logits, trace.label) for _, trace in fitting.traces(())]
        pair = fitting.paired(
            lambda x: classifier.trace(x, [stage]).features[stage].flatten(1).cpu()
        )
        pool = torch.randperm(pair[0].shape[1], generator=generator)[:PROFILED_UNITS]
        utility = unit_utility(pair[0][:, pool], pair[1][:, pool])
        ranked = pool[utility.isfinite()][utility[utility.isfinite()].argsort(descending=True)]
        units = torch.cat([ranked[:3], ranked[-3:]])
        spread, centre = torch.std_mean(pair[0][:, units], 0)
        utilities = layer_utilities(fitting, classifier.description.blocks)
        attacked = self.images(self.clean(self.rows[: self.scale.attacked]))
        return {
            "usual_margin": torch.cat(margins).median().cpu(),
            "dead_gradients": dead_gradients(classifier, attacked, self.data.labels),
            "layer_utilities": torch.tensor(list(utilities.values())),
            "z_scores": (torch.stack(pair)[..., units] - centre) / spread,
        }
