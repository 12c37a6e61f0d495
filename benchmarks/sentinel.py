"""Evasion of a guard with a sentinel at a 10% alarm rate, beside that of the sentinel alone."""

import time

import torch
from settings import parser, print_row, setting

import meetsafe
from meetsafe.attacks.adaptive import Adaptive
from meetsafe.attacks.budget import Budget
from meetsafe.auditing import certification
from meetsafe.auditing.runs import Run
from meetsafe.auditing.sentinel_alone import sentinel_alone
from meetsafe.data.sources import ArraySource
from meetsafe.guard.core import judge_of
from meetsafe.models.classifier import Execution
from meetsafe.ops.rates import describe, rate
from meetsafe.team import ALONE

if __name__ == "__main__":
    command = parser(__doc__)
    command.add_argument("sentinel", help="a model name")
    command.add_argument("--budget", default="l2:0.5")
    command.add_argument("--count", type=int, default=200)
    command.add_argument("--queries", type=int, default=1000, help="for Square")
    command.add_argument("--longer", action="store_true", help="also try ten times the steps")
    command.add_argument("--alone", action="store_true", help="also attack the sentinel alone")
    command.add_argument("--certify", action="store_true")
    arguments = command.parse_args()
    chosen, began = setting(arguments), time.perf_counter()
    model, (norm, eps) = chosen.classifier.model, arguments.budget.split(":")
    guard = meetsafe.fit(model, chosen.fitting, 0.1, sentinel=arguments.sentinel, verbose=False)
    scorer = judge_of(guard).scorer
    images, labels = chosen.correct(arguments.count)
    budget, run = Budget.parse(norm, eps), Run(None, {}, 0, ALONE)
    others = slice(2 * arguments.count, 2 * arguments.count + (500 if arguments.certify else 2600))
    every = chosen.classifier.images(ArraySource(torch.cat([images, chosen.images[others]]), None))
    attacked, truth = every[: len(images)], torch.cat([labels, chosen.labels[others]])

    def report(title: str, hits: torch.Tensor) -> None:
        print_row(title, describe(rate(hits)), f"{time.perf_counter() - began:.0f} s")

    def evaded(among: torch.Tensor, **options: object) -> torch.Tensor:
        hits, rest = ~among, (images[among], labels[among])
        if among.any():
            result = meetsafe.attack(guard, *rest, "adaptive", norm=norm, eps=eps, **options)
            hits[among] = result.success
        return hits

    report("False alarms", guard(chosen.images[others]).flagged)
    if arguments.certify:
        certifier = certification.certifier_for(scorer, budget)
        certified = certification.certified(certifier, attacked, truth, run)
        report("Proven bound on evasion", ~certified)
    report("Evasion by gradients", found := evaded(labels >= 0, queries=0))
    report("With Square too", found := evaded(~found, gradients=False, queries=arguments.queries))
    if arguments.longer:
        report("With ten times the steps too", found := evaded(~found, steps=1000, queries=0))
    if arguments.certify:
        report("Certified, and yet evaded", certified & found)
    elif arguments.alone:
        search, fast, rest = Adaptive(queries=0), Execution.for_search(), every[len(images) :]
        alone = sentinel_alone(scorer, search, budget, fast, attacked, rest, truth, run)
        print_row("The sentinel alone: accuracy", describe(alone["accuracy"]))
        print_row("The sentinel alone: evasion by gradients", describe(alone["evasion"]))
