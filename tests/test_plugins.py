import runpy
from pathlib import Path

import pytest
import torch
from helpers import fit

import meetsafe
from meetsafe.detection.signals.noise import Noise
from meetsafe.extend import ATTACKS, DETECTORS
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


def test_a_subclass_is_not_saved_as_its_parent():
    class Quieter(Noise):
        pass

    with pytest.raises(ValueError, match="`kind` of its own"):
        Quieter().describe()
