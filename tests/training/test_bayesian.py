from dataclasses import replace

import pytest
import timm
import torch
from click.testing import CliRunner
from helpers import archive, classifier_of, smooth_images, train_until_killed
from safetensors.torch import save_file

from meetsafe.bayes import convert, kl
from meetsafe.bayes.layers import bayesian_layers
from meetsafe.cli import main
from meetsafe.data.published import Labelled
from meetsafe.data.sources import ArraySource
from meetsafe.models import hubs
from meetsafe.models.names import resolve_model
from meetsafe.training import loop
from meetsafe.training.examples import Examples
from meetsafe.training.recipe import Recipe
from meetsafe.training.regimes import Loss

CPU = torch.device("cpu")
RECIPE = Recipe.usual(
    fine_tuning=False, architecture="vgg16", width=0.0625, epochs=1, bayesian="all"
)


def train(*words):
    return CliRunner().invoke(main, ["train", *map(str, words)], catch_exceptions=False)


def test_the_loss_is_the_negative_evidence_lower_bound(model, correct):
    bayesian = convert(model, "all", spread=1e-5)
    expected = torch.nn.functional.cross_entropy(model(correct[0]), correct[1]) + kl(bayesian) / 5e5
    assert torch.isclose(Loss(bayesian, "plain", 500_000)(*correct), expected, rtol=1e-3)


@pytest.mark.parametrize("posterior", ["mean-field", "mnf"])
def test_a_killed_bayesian_run_resumes_to_the_same_weights(fashion, posterior, tmp_path):
    examples = Examples.read(Labelled(ArraySource(fashion[0][:256], 1), fashion[1][:256]))
    recipe = replace(RECIPE, posterior=posterior)
    loop.train_network(examples, recipe, tmp_path / "whole", CPU)
    train_until_killed(examples, recipe, tmp_path / "net", step=1)
    loop.train_network(examples, recipe, tmp_path / "net", CPU)
    resumed, whole = (resolve_model(tmp_path / name).module for name in ("net", "whole"))
    assert len(bayesian_layers(resumed)) == 14
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), atol=0, rtol=0)


def test_fine_tuning_a_users_own_model_keeps_its_accuracy(fashion, model_name, correct, tmp_path):
    data = archive(tmp_path / "data.npz", fashion, slice(640))
    test, output = archive(tmp_path / "test.npz", correct), tmp_path / "net.safetensors"
    words = ["--from", model_name, "--bayesian", "blocks.3, head", "--no-crop", "--no-flip"]
    result = train(data, "-o", output, *words, "--deviation-speed", 100, "--test", test)
    assert f"--weights {output}" in result.output.replace("\n", "")
    assert float(result.output.split("accuracy: ")[1].split("%")[0]) > 95
    tuned = resolve_model(model_name, output)
    first = convert(resolve_model(model_name).module).head.posterior.weight_rho
    assert (tuned.module.head.posterior.weight_rho - first).mean() > 0.02
    assert len(tuned.trained_on) == 640
    with pytest.raises(ValueError, match="needs its model's code"):
        resolve_model(output)


def test_a_hubs_model_with_its_own_head_reopens_from_the_checkpoint(tmp_path, monkeypatch):
    save_file(
        timm.create_model("test_resnet", num_classes=3).state_dict(), tmp_path / "w.safetensors"
    )
    build = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained=False, **k: build(name, **k))
    data = archive(tmp_path / "data.npz", (images := smooth_images(6), torch.arange(6) % 3))
    words = ["--from", "timm:test_resnet", "--weights", tmp_path / "w.safetensors", "--size", 32]
    assert train(data, "-o", tmp_path / "net", *words, "--bayesian", "last").exit_code == 0
    classifier = classifier_of(tmp_path / "net", images)
    assert (classifier.classes.count, classifier.description.is_random) == (3, True)
    assert tuple(classifier.model.mean) == tuple(hubs.from_hub("timm:test_resnet").mean)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--prior", "cauchy"], "go with --bayesian"),
        (["--from", "net", "--arch", "vgg16"], "leave out --arch"),
        (["--mean", "0.5"], "go with --from"),
    ],
)
def test_options_that_would_do_nothing_are_refused(words, message, tmp_path):
    result = train("mnist", "-o", tmp_path / "net", *words)
    assert result.exit_code != 0
    assert message in result.output
