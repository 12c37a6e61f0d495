"""A job resumes its own checkpoint, also one from the first release, and never another job's."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import Wrapped, classifier_of
from torch import nn

import meetsafe
from meetsafe import MeetSafeWarning
from meetsafe.data.published import Labelled
from meetsafe.data.sources import ArraySource
from meetsafe.models.checkpoints import Checkpoint
from meetsafe.models.classifier import wrap
from meetsafe.models.names import resolve_model
from meetsafe.training.examples import Examples
from meetsafe.training.loop import train_network
from meetsafe.training.recipe import Recipe

# The first release wrote these, by the jobs below. Each "-interrupted" one was killed at step 3.
RELEASED = Path(__file__).with_name("released")
RECIPE = Recipe("sentinel", 0.03, epochs=2, batch_size=16, mixed_precision=False)
OTHER_JOB = "other settings or data"


def small_model():
    """Its weights are the same on every machine."""
    layer = nn.Linear(16, 10, bias=False)
    layer.weight.data = (torch.arange(160).square() % 23 - 11).view(10, 16) / 8
    return nn.Sequential(nn.AvgPool2d(7), nn.Flatten(), layer).eval()


def other_code():
    """The same weights in a model that answers differently."""
    return nn.Sequential(nn.MaxPool2d(7), *small_model()[1:]).eval()


def labelled(fashion):
    return Labelled(ArraySource(fashion[0][:64], 1), fashion[1][:64])


def train(fashion, path):
    train_network(Examples.read(labelled(fashion)), RECIPE, path, torch.device("cpu"))


def tune(fashion, path, model=small_model, **options):
    base = wrap(model(), fashion[0][:64], **{"mean": 0.3, "std": 0.4} | options)[0]
    examples = Examples.shaped(labelled(fashion), base.geometry, base.classes)
    train_network(examples, RECIPE, path, torch.device("cpu"), base=base)


def harden(fashion, path, model=small_model, **options):
    options = {"mean": 0.3, "std": 0.4, "eps": "8/255", "width": 0.03, "epochs": 6} | options
    meetsafe.harden(model(), fashion[0][:64], path, **options)


def released(name, tmp_path):
    return Path(shutil.copy(RELEASED / f"{name}.safetensors", tmp_path))


@pytest.mark.parametrize("job", [tune, harden])
@pytest.mark.parametrize(
    ("change", "named"),
    [({"mean": 0.301}, "mean"), ({"std": 0.401}, "std"), ({"model": other_code}, "outputs")],
)
def test_a_model_that_is_fed_or_built_differently_is_another_job(
    job, change, named, fashion, tmp_path
):
    job(fashion, path := tmp_path / "net")
    written = path.read_bytes()
    with pytest.raises(ValueError, match=f"{OTHER_JOB} .*{named}"):
        job(fashion, path, **change)
    assert path.read_bytes() == written


@pytest.mark.parametrize("job", [tune, harden])
def test_rounding_in_the_model_does_not_make_another_job(job, fashion, tmp_path):
    job(fashion, path := tmp_path / "net", lambda: Wrapped(small_model(), lambda x: x))
    written = path.read_bytes()
    job(fashion, path, lambda: Wrapped(small_model(), lambda x: x.bfloat16().float()))
    assert path.read_bytes() == written


def test_every_fact_about_the_examples_counts(fashion, tmp_path):
    train(fashion, path := tmp_path / "net")
    examples = Examples.read(labelled(fashion))
    changes = {
        "class names": {"classes": replace(examples.classes, names=list("abcdefghij"))},
        "classes": {"classes": replace(examples.classes, count=11)},
        "geometry": {"geometry": replace(examples.geometry, resize=(32, 32))},
        "images or labels": {"labels": examples.labels.roll(1)},
        "pixel statistics": {"std": 1.01 * examples.std},
    }
    for named, change in changes.items():
        with pytest.raises(ValueError, match=rf"{OTHER_JOB} \({named}\)"):
            train_network(replace(examples, **change), RECIPE, path, torch.device("cpu"))


@pytest.mark.parametrize(
    ("job", "tolerance"),
    [
        (train, 1e-4),
        pytest.param(tune, 1e-4, marks=pytest.mark.filterwarnings("ignore:.*an earlier release")),
        # Hardening uses bfloat16 where there is any.
        (harden, 0.02),
    ],
)
def test_a_released_run_resumes_to_the_released_weights(job, tolerance, fashion, tmp_path):
    job(fashion, path := released(f"{job.__name__}-interrupted", tmp_path))
    resumed, whole = map(Checkpoint.load, (path, RELEASED / f"{job.__name__}.safetensors"))
    assert (resumed.step, resumed.steps, resumed.optimiser) == (whole.steps, whole.steps, {})
    torch.testing.assert_close(resumed.weights, whole.weights, atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("job", "name", "change"),
    [
        (tune, "tune", {"mean": 0.31}),
        (tune, "tune-interrupted", {"std": 0.41}),
        (harden, "harden", {"eps": "4/255"}),
        (harden, "harden-interrupted", {"mean": 0.33}),
        (harden, "harden-interrupted", {"model": other_code}),
    ],
)
def test_a_released_checkpoint_of_another_job_is_refused(job, name, change, fashion, tmp_path):
    with pytest.raises(ValueError, match=OTHER_JOB):
        job(fashion, released(name, tmp_path), **change)


@pytest.mark.parametrize(("job", "facts"), [(tune, "code"), (harden, "mean, std and code")])
def test_what_a_released_checkpoint_cannot_show_is_named(job, facts, fashion, tmp_path):
    written = (path := released(job.__name__, tmp_path)).read_bytes()
    with pytest.warns(MeetSafeWarning, match=f"without recording the model's {facts};"):
        job(fashion, path)
    assert path.read_bytes() == written


def test_finished_released_checkpoints_open(fashion, tmp_path):
    train(fashion, path := released("train", tmp_path))
    assert classifier_of(path, fashion[0]).classes.count == 10
    assert len(resolve_model(RELEASED / "harden.safetensors").trained_on) == 51
