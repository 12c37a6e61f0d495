"""The paper's 24 models, and how much of its work each scale does."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from meetsafe.attacks.budget import Budget
from meetsafe.attacks.cw import CarliniWagner
from meetsafe.attacks.pgd import Pgd
from meetsafe.comparing.cells import Method
from meetsafe.papers.base import BaseScale
from meetsafe.training.recipe import BAYESIAN, Recipe

DETERMINISTIC = "Deterministic"
# By the paper's names: the Bayesian layers, their posterior and their prior.
VARIANTS = {
    DETERMINISTIC: ("", "mean-field", "gaussian"),
    "BLLRe": ("last", "mean-field", "gaussian"),
    "BLLMNF": ("last", "mnf", "gaussian"),
    "FullRe": ("all", "mean-field", "gaussian"),
    "FullMNF": ("all", "mnf", "gaussian"),
    "BLLMNF Cau": ("last", "mnf", "cauchy"),
    "BLLMNF Gum": ("last", "mnf", "gumbel"),
    "FullMNF Cau": ("all", "mnf", "cauchy"),
    "FullMNF Gum": ("all", "mnf", "gumbel"),
}
# In the order of Tables B1 to B4. The first also has Table B5's priors, and the figures.
NETWORKS = [(data, net) for data in ("mnist", "fashion-mnist") for net in ("vgg16", "vgg19")]


class Setup(NamedTuple):
    data: str
    network: str
    variant: str

    def __str__(self) -> str:
        return " ".join(self)

    @property
    def deterministic(self) -> "Setup":
        return self._replace(variant=DETERMINISTIC)


EVERY_SCALE = (
    "The deterministic network, AUROC and detection rates are our additions.",
    "C&W has its distance term, the Cauchy KL is estimated by sampling, and BLLRe has its Bayesian "
    "layer last. The authors' code differs in all three; docs/methods.md has the details.",
    "Features are centred on their class but share one PCA, and each class keeps 128 vectors.",
    "Attacks average five fresh passes, and are judged on draws that they did not use. Only those "
    "that fool the model count.",
    "Each cell is one run. Repeat with --seed for intervals.",
)


@dataclass(frozen=True)
class Scale(BaseScale):
    """With `fine_tuning`, Bayesian models start from the deterministic one, on `tuned` images."""

    training: Recipe
    fine_tuning: Recipe | None = None
    tuned: int | None = None
    networks: Sequence[tuple[str, str]] = tuple(NETWORKS)
    side: int = 32
    passes: int = 20
    pgd_steps: int = 200
    targeted: bool = True

    @property
    def setups(self) -> list[Setup]:
        return [
            Setup(*pair, variant)
            for pair in self.networks
            for variant, (_, _, prior) in VARIANTS.items()
            if prior == "gaussian" or pair == NETWORKS[0]
        ]

    def is_tuned(self, setup: Setup) -> bool:
        return self.fine_tuning is not None and setup.variant != DETERMINISTIC

    def recipe(self, setup: Setup, seed: int) -> Recipe:
        layers, posterior, prior = VARIANTS[setup.variant]
        own = self.fine_tuning if self.fine_tuning and self.is_tuned(setup) else self.training
        own = replace(own, architecture=setup.network, seed=seed)
        return replace(own, bayesian=layers, posterior=posterior, prior=prior)

    def pgd(self, eps: float) -> Method:
        """The paper's steps of 0.01, or longer ones if they could not cross the budget."""
        share = max(0.01 / eps, 2.5 / self.pgd_steps)
        return Method(Pgd(self.pgd_steps, min(1.0, share)), Budget("linf", eps, False))

    @property
    def attacks(self) -> dict[str, Method]:
        unbounded = Budget("l2", quantised=False)
        return {
            f"CW {rate}": Method(replace(self.cw, step_size=rate), unbounded)
            for rate in (0.005, 0.01)
        } | {f"PGD {eps}": self.pgd(eps) for eps in (0.15, 0.3)}


_PAPER = Recipe(width=0.25, flip=False, crop=False, **BAYESIAN)
_SHORT = replace(_PAPER, width=0.125, epochs=2, batch_size=128, learning_rate=0.005, warmup=0.2)
_TUNING = replace(_SHORT, epochs=1, batch_size=64, learning_rate=3e-4, deviation_speed=30.0)

PAPER = Scale("paper", EVERY_SCALE, _PAPER)
SMALL = Scale(
    "small",
    (
        "PGD is untargeted and takes 20 steps, and C&W 2 rounds of 20 from a weight of 1.",
        *EVERY_SCALE,
    ),
    _SHORT,
    _TUNING,
    own_models=(
        "The VGGs have 1/8 width in place of 1/4, and train for 2 epochs in place of 30.",
        "Each Bayesian model is the deterministic one, converted and fine-tuned on the evidence "
        "lower bound for 125 steps, with deviations that learn 30 times as fast as the weights.",
    ),
    tuned=8000,
    fitted=1600,
    clean=1000,
    attacked=80,
    pgd_steps=20,
    targeted=False,
    cw=CarliniWagner(20, 2, weight=1.0),
)
SMOKE = Scale(
    "smoke",
    (
        "This scale only shows that everything runs. Its figures mean nothing.",
        "Attacks take a few steps.",
        *EVERY_SCALE,
    ),
    replace(_SHORT, width=0.0625, epochs=1, batch_size=64),
    _TUNING,
    own_models=(
        "The demo's Fashion-MNIST images, shrunk to 8 pixels, stand in for MNIST. One VGG16 at "
        "1/16 width gets a few steps of training.",
    ),
    tuned=128,
    networks=NETWORKS[:1],
    side=8,
    passes=2,
    fitted=160,
    clean=60,
    attacked=8,
    pgd_steps=2,
    targeted=False,
    cw=CarliniWagner(2, 1, weight=1.0),
)
SCALES = {scale.name: scale for scale in (SMOKE, SMALL, PAPER)}
