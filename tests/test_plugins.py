import runpy
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from helpers import fit

import meetsafe
from meetsafe.detection.signals.noise import Noise
from meetsafe.extend import (
    ATTACKS,
    DETECTORS,
    Attack,
    Detector,
    Head,
    Logistic,
    Mixture,
    Signal,
    TailMaximum,
)
from meetsafe.support.parts import Part

PLUGIN = Path(__file__).parents[1] / "examples" / "plugin.py"


@pytest.fixture
def plugin():
    runpy.run_path(PLUGIN)
    yield
    del DETECTORS["energy"], ATTACKS["random-fgsm"]


def test_the_example_fits_saves_loads_and_is_attacked(plugin, model, clean, correct, tmp_path):
    assert len(PLUGIN.read_text().splitlines()) < 40
    fit(model, clean[:300], detector="energy").save(tmp_path / "guard")
    guard, (images, labels) = meetsafe.load(tmp_path / "guard", model), correct
    assert 0.02 < guard(images).flagged.double().mean() < 0.25
    result = meetsafe.attack(model, images, labels, "random-fgsm", eps="20/255")
    assert result.distance.max() <= 20 / 255 + 1e-6
    assert torch.equal(result.success, model(result.images).argmax(1) != labels)
    assert meetsafe.attack(guard, images[:8], labels[:8], "adaptive", eps="40/255").success.all()
    del Part._kinds["energy"]
    with pytest.raises(ValueError, match=r"'energy'.*load its plugin"):
        meetsafe.load(tmp_path / "guard", model)


class FirstRelease(Signal):
    """It uses each name that the first release's manual gave for a signal."""

    kind, names = "first-release", ("shift", "mirror")
    fitted, settings = ("usual", "moved"), ("layer",)
    memorises = tolerates_rounding = keyed = True

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    @property
    def layers(self):
        return (self.layer,)

    def redrawn(self):
        return self

    def fit(self, lesson):
        found = torch.cat([t.features[self.layer] for _, t in lesson.traces(self.layers)])
        assert len(found) == sum(len(batch) for batch in lesson.images)
        self.usual = found.mean((0, 2))
        self.moved = torch.cat([(attacked - x).abs() for x, attacked in lesson.pairs]).max()

    def views(self, images):
        return [images.flip(3)]

    def forward(self, images, trace, classifier):
        shift = (trace.features[self.layer].mean(2) - self.usual).norm(dim=1) / self.moved
        (mirrored,) = self.view_logits(images, trace, classifier)
        return torch.stack([shift, -mirrored.gather(1, trace.label[:, None])[:, 0]], 1)


@dataclass(frozen=True)
class FirstReleaseAttack(Attack):
    start: float = 0.5

    def search(self, task):
        point = task.clean.lerp(task.budget.random_point(task.clean, task.generator), self.start)
        gradient, _ = task.ascent(point)
        return point + task.budget.eps * task.budget.steepest(gradient)


class Sum(Head):
    kind, fitted = "sum", ("spread",)

    def fit(self, samples):
        self.spread = samples.clean.std(0)

    def forward(self, values):
        return (values / self.spread).sum(1, keepdim=True)

    def most_unusual(self, values, alarm):
        return (values / self.spread).argmax(1)


@pytest.mark.parametrize("head", [TailMaximum, Mixture, Logistic, Sum])
def test_a_plugin_for_the_first_release_works_with_each_head(
    head, monkeypatch, model, clean, correct, tmp_path
):
    monkeypatch.setitem(DETECTORS, "old", lambda layer="": Detector([FirstRelease(layer)], head()))
    monkeypatch.setitem(ATTACKS, "old", FirstReleaseAttack)
    guard, (images, labels) = fit(model, clean[:400], detector="old", layer="blocks.1"), correct
    guard.save(tmp_path / "guard")
    verdict = meetsafe.load(tmp_path / "guard", model)(images)
    assert torch.equal(verdict.score, guard(images).score)
    assert 0.02 < verdict.flagged.double().mean() < 0.25
    assert set(verdict.fired) <= {None, "shift", "mirror"}
    result = meetsafe.attack(guard, images[:40], labels[:40], "old", eps="20/255", start=0.2)
    after = guard(result.images)
    assert result.success.any()
    assert torch.equal(result.success, (after.label != labels[:40]) & ~after.flagged)


def test_a_subclass_is_not_saved_as_its_parent():
    class Quieter(Noise):
        pass

    with pytest.raises(ValueError, match="`kind` of its own"):
        Quieter().describe()
