import numpy as np
import pytest
import torch
from helpers import Wrapped, colour_net, fit, scorer_of, smooth_images, task_on
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import stats
from sklearn.decomposition import PCA
from torch import nn

import meetsafe
from meetsafe.attacks.budget import Budget
from meetsafe.auditing import trials
from meetsafe.bayes import convert
from meetsafe.detection.signals.class_references import ClassReferences
from meetsafe.detection.signals.keyed import Key
from meetsafe.models import assets
from meetsafe.models.classifier import Execution
from meetsafe.ops.distances import DISTANCES

IMAGES, OTHERS = smooth_images(120), smooth_images(9, seed=1)
ORACLES = {
    "wasserstein": stats.wasserstein_distance,
    "energy": stats.energy_distance,
    "coordinate": lambda a, b: np.abs(a - b).mean(),
}


def distances(guard, images):
    return guard(images).signals["bayes-distance"]


@given(
    st.sampled_from(sorted(DISTANCES)),
    st.integers(1, 9).flatmap(
        lambda length: arrays(
            float, (2, 5, length), elements=st.integers(-40, 40).map(lambda n: n / 7)
        )
    ),
)
def test_distances_equal_scipys(name, vectors):
    found = DISTANCES[name](torch.tensor(vectors[:, :2]), torch.tensor(vectors[:, 2:]))
    expected = [[[ORACLES[name](a, b) for b in each[2:]] for a in each[:2]] for each in vectors]
    assert np.allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize("reduce", ["mean", "min", "median"])
def test_the_distance_to_a_class_by_hand(reduce):
    draws = torch.Generator().manual_seed(0)
    labels = torch.tensor([0] * 21 + [2] * 9 + [3] * 2 + [4] * 3)
    features = torch.randn(1, 35, 6, generator=draws) * torch.arange(1, 7) + 9 * labels[:, None]
    (references := ClassReferences()).fit(features, labels, 5, 3, 100)
    own = {0: features[0, :21], 2: features[0, 21:30], 1: features[0, 30:]}
    pca = PCA(3).fit(torch.cat([each - each.mean(0) for each in own.values()]))
    passes = torch.randn(4, 3, 6, generator=draws)
    found = references(passes, torch.tensor(list(own)), "coordinate", reduce)
    for image, clean in enumerate(own.values()):
        ours, theirs = (pca.transform(each - clean.mean(0)) for each in (passes[:, image], clean))
        pairs = np.abs(ours[:, None] - theirs).mean(2)
        assert found[image] == pytest.approx(getattr(np, reduce)(pairs, 1).mean(), rel=1e-4)


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (colour_net, {"bayesian": "all", "layer": ["conv", "logits"], "distance": "energy"}),
        (colour_net, {"bayesian": ["2"], "posterior": "mnf", "head": "logistic"}),
        (lambda: Wrapped(colour_net(), lambda z: 2 * z), {"reduce": "min"}),
        (lambda: nn.Sequential(colour_net()[:3], nn.AdaptiveMaxPool2d(1), nn.Flatten()), {}),
        (lambda: convert(colour_net(), "last", posterior="mnf"), {"margin": False}),
        (lambda: convert(colour_net(), "all"), {"layer": "conv"}),
    ],
)
def test_a_verdict_repeats_in_any_batch_and_from_a_file(build, options, tmp_path):
    guard = fit(build(), IMAGES, detector="bayes", passes=4, **options)
    together = distances(guard, OTHERS)
    guard.save(tmp_path / "guard")
    reopened = meetsafe.load(tmp_path / "guard", build())
    alone = torch.cat([distances(reopened, image) for image in OTHERS.flip(0)]).flip(0)
    assert torch.allclose(alone, together, rtol=1e-3)
    guessed = scorer_of(guard).measure(OTHERS, Execution(fresh_draws=True))[1]
    together = together.view(len(OTHERS), -1)
    assert not torch.allclose(guessed[:, : together.shape[1]], together, rtol=1e-3)


def test_the_key_decides_the_draws_and_is_not_described():
    def keyed(images=IMAGES, **options):
        return fit(colour_net(), images, detector="bayes", **options)

    first, again, other = keyed(key="swordfish"), keyed(key="swordfish"), keyed(key="trout")
    assert torch.equal(distances(first, OTHERS), distances(again, OTHERS))
    assert not torch.equal(distances(first, OTHERS), distances(other, OTHERS))
    assert "swordfish" not in str(scorer_of(first).detector.describe())
    guards = keyed(), keyed(seed=1), keyed(smooth_images(120, seed=2))
    assert (
        len({bytes(scorer_of(guard).detector.signals[0].secret.tolist()) for guard in guards}) == 3
    )


def test_each_image_meets_its_own_mix_of_draws():
    picks = Key.derived(b"a").picks(IMAGES, 20)
    assert torch.equal(picks // 2, torch.arange(20)[:, None].expand(20, 120))
    assert len(picks.unique(dim=1).T) == 120
    assert torch.equal(Key.derived(b"a").picks(IMAGES + 1e-4, 20), picks)
    assert (Key.derived(b"b").picks(IMAGES, 20) == picks).double().mean() == pytest.approx(0.5, 0.1)


def test_a_bayesian_last_layer_needs_one_pass_through_the_model():
    guard, calls = fit(net := colour_net(), IMAGES, detector="bayes"), []
    net[0].register_forward_hook(lambda *_: calls.append(1))
    guard(OTHERS)
    assert len(calls) == 1


def test_it_catches_large_and_least_norm_attacks(guards, model, correct):
    for method, eps in [("pgd", "38/255"), ("ddn", None)]:
        result = meetsafe.attack(model, *(part[:50] for part in correct), method, eps=eps)
        assert guards["bayes"](result.images[result.success]).flagged.double().mean() > 0.85


@pytest.mark.parametrize("key_known", [False, True])
def test_a_search_meets_the_judging_draws_only_with_the_key(guards, correct, key_known):
    guard, (images, labels) = guards["bayes"], (part[:8] for part in correct)
    task = task_on(guard, images, labels, Budget("linf", 0.1), key_known=key_known)
    searched = task.as_known_to_attacker()
    assert torch.equal(searched.respond(images).alarms, task.respond(images).alarms) == key_known
    assert (
        torch.equal(searched.respond(images).alarms, searched.respond(images).alarms) == key_known
    )


@pytest.mark.parametrize(("method", "eps"), [("pgd", "25/255"), ("cw", None), ("deepfool", None)])
def test_wins_on_a_bayesian_model_carry_over_to_other_draws(model, correct, method, eps):
    bayesian, (images, labels) = convert(model, spread=0.3), (part[:30] for part in correct)
    effort = {"steps": 40, "rounds": 2, "weight": 1.0} if method == "cw" else {}
    result = meetsafe.attack(bayesian, images, labels, method, eps=eps, **effort)
    with torch.no_grad():
        predicted = meetsafe.bayes.sample(bayesian, result.images, 200).softmax(2).mean(0).argmax(1)
    assert result.success.double().mean() > 0.85
    assert (predicted != labels).double().mean() > 0.85


@pytest.mark.filterwarnings("ignore:gradients may be masked")
def test_the_audit_reports_evasion_with_and_without_the_key(guards, monkeypatch):
    monkeypatch.setitem(trials.EFFORTS, "brief", trials.Effort(8, 0.1))
    images, labels = (part[-60:] for part in assets.fashion_mnist())
    report = meetsafe.audit(guards["bayes"], images, labels, eps="38/255", effort="brief")
    summary = report.to_dict()
    rows, evasion = {row["name"]: row for row in summary["attacks"]}, summary["evasion"]
    assert (rows["adaptive"]["knows_key"], rows[trials.KEY_UNKNOWN]["knows_key"]) == (True, False)
    assert 4 < rows[trials.KEY_UNKNOWN]["evasion"]["count"] <= evasion["key_unknown"]["count"]
    assert evasion["key_unknown"]["count"] <= evasion["worst_case"]["count"]
    assert "but not its key" in summary["decision"]["key_unknown"]["headline"]
