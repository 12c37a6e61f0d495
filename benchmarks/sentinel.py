"""Worst-case evasion of a guard with a sentinel, by 8-bit images that the exact guard judges.

Each attack runs only on the images that are still standing, so each row includes those above it.
"""

import argparse
import json
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from settings import print_header, print_row

import meetsafe
from meetsafe.attacks.adaptive import Adaptive
from meetsafe.attacks.budget import Budget
from meetsafe.auditing import certification
from meetsafe.auditing.runs import Run
from meetsafe.auditing.sentinel_alone import sentinel_alone
from meetsafe.data.labels import find_labels
from meetsafe.data.sources import single_source
from meetsafe.guard.core import judge_of
from meetsafe.models.classifier import Execution, wrap
from meetsafe.ops.margins import is_among
from meetsafe.ops.rates import describe, rate
from meetsafe.support.storage import write_atomically
from meetsafe.team import ALONE

# The arguments that decide the guard. A folder that was made with other values is refused.
FITTED_WITH = ("model", "weights", "sentinel", "fitting", "split", "alarm_rate", "harmless")


def parsed():
    command = argparse.ArgumentParser(description=__doc__)
    add, flag = command.add_argument, partial(command.add_argument, action="store_true")
    add("model", help="a model name, as for `meetsafe fit`")
    add("sentinel", help="a model name, or a file from `meetsafe harden`")
    add("fitting", help="clean images to fit the guard on")
    add("evaluation", nargs="?", help="labelled images to attack, unless --split is given")
    add("--split", type=int, help="fit on this many images of FITTING, and evaluate on the rest")
    add("--weights")
    add("--norm", default="linf")
    add("--eps", required=True)
    add("--alarm-rate", type=float, default=0.05)
    add("--harmless", nargs="+", help="classes, by name or index")
    add("--count", type=int, default=100, help="how many correctly classified images to attack")
    add("--queries", type=int, default=Adaptive.queries, help="for Square")
    add("--keep", type=Path, help="a folder for the guard and the wins, which later runs reuse")
    flag("--no-alone", help="do not attack the sentinel alone")
    flag("--longer", help="also try ten times the steps")
    flag("--autoattack", help="also try AutoAttack's APGD-T")
    add("--autoattack-steps", type=int, default=100)
    add("--autoattack-classes", type=int, default=9)
    flag("--certify")
    arguments = command.parse_args()
    if (arguments.evaluation is None) == (arguments.split is None):
        command.error("give either EVALUATION or --split")
    return arguments


def fitted(arguments, folder):
    """Return the guard that the folder holds. If it has none, one is fitted and saved there."""
    path, record = folder / "guard.safetensors", folder / "fitted-with.json"
    settings = {name: getattr(arguments, name) for name in FITTED_WITH}
    given = {"weights": arguments.weights, "sentinel": arguments.sentinel}
    if record.exists():
        if json.loads(record.read_text()) != settings:
            raise SystemExit(f"{folder} holds a guard with other settings; choose another folder")
        return meetsafe.load(path, arguments.model, **given)
    images = arguments.fitting
    if arguments.split:
        classifier, source = wrap(arguments.model, images, weights=arguments.weights)
        images = torch.cat(list(classifier.images(source)[: arguments.split]))
    guard = meetsafe.fit(
        arguments.model, images, arguments.alarm_rate, harmless=arguments.harmless, **given
    )
    folder.mkdir(parents=True, exist_ok=True)
    guard.save(path)
    record.write_text(json.dumps(settings))
    return guard


class Tally:
    """Runs attacks on the images still standing, and keeps each image's outcomes in a file."""

    def __init__(self, images, labels, path):
        self.images, self.labels, self.path = images, labels, path
        self.known = json.loads(path.read_text()) if path.exists() else {}
        self.evaded = torch.zeros(len(images), dtype=torch.bool)

    def add(self, title, attack):
        """Print a row for `attack`, a function from images and labels to their successes."""
        known, names = self.known.setdefault(title, {}), list(map(str, self.images.rows))
        standing = (~self.evaded).nonzero()[:, 0].tolist()
        untried, size = [i for i in standing if names[i] not in known], self.images.batch_size
        for places in (untried[first : first + size] for first in range(0, len(untried), size)):
            batch, began = self.images[torch.tensor(places).numpy()], time.perf_counter()
            wins = attack(torch.cat(list(batch)), self.labels[batch.rows]).tolist()
            seconds = (time.perf_counter() - began) / len(places)
            known |= {names[i]: (won, seconds) for i, won in zip(places, wins, strict=True)}
            write_atomically(self.path, json.dumps(self.known).encode())
        added, is_first = [i for i in standing if known[names[i]][0]], not self.evaded.any()
        self.evaded[added] = True
        seconds = sum(known[names[i]][1] for i in standing)
        listed = "" if is_first else ", ".join(names[i] for i in added) or "none"
        print_row(title, describe(rate(self.evaded)), f"{seconds:.0f}", listed)


def measure(arguments, folder):
    guard, budget = fitted(arguments, folder), Budget.parse(arguments.norm, arguments.eps)
    judge, path = judge_of(guard), Path(arguments.evaluation or arguments.fitting)
    scorer, classifier = judge.scorer, judge.scorer.classifier
    source = single_source(path, classifier.geometry.channels)
    labels = find_labels(source, None, classifier.classes).indices
    every = classifier.images(source)[arguments.split :]
    verdict, truth = judge.verdicts(every), labels[every.rows]
    eligible = (verdict.label == truth) & ~is_among(truth, guard.harmless)
    chosen = eligible & (eligible.cumsum(0) <= arguments.count)
    attacked, others = (every[mask.nonzero()[:, 0].numpy()] for mask in (chosen, ~chosen))
    tally = Tally(attacked, labels, folder / f"wins-{path.stem}-{budget.norm}-{budget.eps:g}.json")

    def adaptive(images, labels, **options):
        size = {"norm": budget.norm, "eps": budget.eps}
        return meetsafe.attack(guard, images, labels, "adaptive", **size, **options).success

    print_header(str(budget), "Share", "Seconds", "Images that this attack added")
    alarms = verdict.flagged[scorer.can_flag(verdict.label)]
    print_row("False alarms", describe(rate(alarms)), "", "")
    tally.add("Evasion by `adaptive`'s gradients", partial(adaptive, queries=0))
    if queries := arguments.queries:
        square = partial(adaptive, gradients=False, queries=queries)
        tally.add(f"With {queries:,} queries of Square", square)
    if arguments.longer:
        longer = partial(adaptive, steps=10 * Adaptive.steps, queries=0)
        tally.add("With ten times the steps", longer)
    if arguments.autoattack:
        from autoattack import evades_by_apgd_t

        steps, classes = arguments.autoattack_steps, arguments.autoattack_classes
        theirs = partial(evades_by_apgd_t, guard, budget=budget, steps=steps, classes=classes)
        tally.add(f"With APGD-T, {steps} steps toward up to {classes} classes", theirs)
    run, began = Run(None, {}, 0, ALONE), time.perf_counter()
    if arguments.certify:
        certifier = certification.certifier_for(scorer, budget)
        certified = certification.certified(certifier, attacked, labels, run)
        seconds = f"{time.perf_counter() - began:.0f}"
        print_row("Proven bound on evasion", describe(rate(~certified)), seconds, "")
        print_row("Certified, and yet evaded", describe(rate(certified & tally.evaded)), "", "")
    elif not arguments.no_alone:
        search, fast = Adaptive(queries=0), Execution.for_search()
        if alone := sentinel_alone(scorer, search, budget, fast, attacked, others, labels, run):
            seconds = f"{time.perf_counter() - began:.0f}"
            print_row("The sentinel alone: accuracy", describe(alone["accuracy"]), "", "")
            print_row("The sentinel alone: evasion", describe(alone["evasion"]), seconds, "")


if __name__ == "__main__":
    arguments = parsed()
    with TemporaryDirectory() as scratch:
        measure(arguments, arguments.keep or Path(scratch))
