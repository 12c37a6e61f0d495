"""Robust accuracy under `adaptive` against a guard that never flags, beside AutoAttack's.

`sentinel.py --autoattack` uses `evades_by_apgd_t` to make the same comparison on a real guard.
"""

import copy
import hashlib
from dataclasses import replace
from pathlib import Path

import torch
from pyautoattack import AutoAttack
from pyautoattack.autopgd_base import APGDAttack_targeted
from safetensors.torch import load_file, save_file
from settings import parser, print_header, print_row, setting

import meetsafe
from meetsafe.attacks.budget import Budget
from meetsafe.attacks.losses import Goal
from meetsafe.guard.core import judge_of
from meetsafe.models.classifier.identity import fingerprint
from meetsafe.ops.margins import margin

# APGD returns to its point of highest loss, and that should be one at which the model is fooled.
FOOLED_BONUS = 100.0


class RejectionAware(APGDAttack_targeted):
    """APGD-T on a module whose last class is rejection, which counts as a failure."""

    def dlr_loss_targeted(self, logits, labels):
        # The DLR loss compares the target with the true class alone, so it would ignore rejection.
        is_fooled = logits[:, :-1].argmax(1) == self.y_target
        return margin(logits, self.y_target) + FOOLED_BONUS * is_fooled


def evades_by_apgd_t(guard, images, labels, budget, steps=100, classes=9):
    """Whether APGD-T toward any wrong class gives an 8-bit image that the real guard passes."""
    module, goal = guard.as_module(), Goal(labels, allowed=guard.harmless)
    attack = RejectionAware(module, steps, budget.norm.capitalize(), eps=budget.eps)
    attack.init_hyperparam(images)
    torch.manual_seed(0)
    with torch.no_grad():
        ranked = goal.ranked(module(images)[:, :-1], classes)
    won = torch.zeros(len(images), dtype=torch.bool)
    for targets in ranked.unbind(1):
        if len(rows := (~won).nonzero()[:, 0]):
            attack.y_target = targets[rows]
            highest = attack.attack_single_run(images[rows], labels[rows])[0].detach()
            verdict = guard(budget.admit(highest, images[rows]))
            won[rows] = goal[rows].is_met(verdict.label, verdict.flagged)
    return won


def oracle(model, images, labels, budget, cache):
    """Whether each image keeps its label under standard AutoAttack."""
    key = hashlib.sha256(f"{fingerprint(model)} {budget}".encode() + images.numpy().tobytes())
    path = cache / f"autoattack-{key.hexdigest()[:16]}.safetensors"
    if not path.exists():
        frozen = copy.deepcopy(model).requires_grad_(False).to(memory_format=torch.channels_last)
        attack = AutoAttack(frozen, norm=budget.norm.capitalize(), eps=budget.eps, seed=0)
        found = attack.run_standard_evaluation(images, labels, batch_size=100)[0]
        cache.mkdir(parents=True, exist_ok=True)
        save_file({"robust": model(found).argmax(1) == labels}, path)
    return load_file(path)["robust"]


if __name__ == "__main__":
    command = parser(__doc__)
    command.add_argument("--norm", required=True)
    command.add_argument("--eps", required=True)
    command.add_argument("--count", type=int, default=200)
    command.add_argument("--cache", type=Path, default=Path(".benchmark-cache"))
    arguments = command.parse_args()
    chosen, budget = setting(arguments), Budget.parse(arguments.norm, arguments.eps)
    images, labels = chosen.images[: arguments.count], chosen.labels[: arguments.count]
    theirs = oracle(chosen.bare, images, labels, budget, arguments.cache)
    print_header(f"{budget}, {len(images)} images", "Robust accuracy", "Missed")
    print_row("AutoAttack", f"{theirs.double().mean():.1%}", "")
    guard = meetsafe.fit(chosen.classifier.model, chosen.fitting[:1000], verbose=False)
    scorer = judge_of(guard).scorer
    scorer.calibration = replace(scorer.calibration, scores=scorer.calibration.scores + 1e6)
    for title, quantise in [("adaptive, 8-bit", True), ("adaptive, float", False)]:
        ours = ~meetsafe.attack(
            guard, images, labels, "adaptive", norm=budget.norm, eps=budget.eps, quantise=quantise
        ).success
        missed = int((ours & ~theirs).sum())
        print_row(title, f"{ours.double().mean():.1%}", missed)
