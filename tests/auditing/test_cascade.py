"""Audits of a linear model, for which it is known exactly which images can be fooled."""

import pytest
import torch
from helpers import Wrapped, fit, linear_net, smooth_images

import meetsafe
from meetsafe.auditing import audit as auditing
from meetsafe.auditing import stopping, trials
from meetsafe.auditing.outcomes import TrialRunner
from meetsafe.data.sources import single_source
from meetsafe.guard import fitting
from meetsafe.guard.core import judge_of

NET, IMAGES = linear_net((1, 8, 8), 3), smooth_images(800, 1, (8, 8))
CLEAN, UNSEEN = IMAGES[:500], IMAGES[500:]
LABELS, EPS = NET(UNSEEN).argmax(1), 8 / 255

pytestmark = pytest.mark.filterwarnings("ignore:gradients may be masked")


@pytest.fixture(scope="module")
def guard():
    return fit(NET, CLEAN, detector="squeezing")


@pytest.fixture
def cells(monkeypatch):
    """Record each trial that runs, with its rows and its result."""
    found, cell = [], TrialRunner.cell

    def recorded(runner, trial, images, earlier):
        found.append((trial, images.rows.tolist(), result := cell(runner, trial, images, earlier)))
        return result

    monkeypatch.setattr(TrialRunner, "cell", recorded)
    return found


def audit(guard, labels=LABELS, **options):
    options = {"eps": EPS, "effort": "brief", "count": 96} | options
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(trials.EFFORTS, "brief", trials.Effort(96, 0.05))
        return meetsafe.audit(guard, UNSEEN, labels, **options).to_dict()


def rows_of(cells, name):
    return {row for trial, rows, _ in cells if trial.name == name for row in rows}


def won(cells, wanted):
    return {
        row
        for trial, rows, cell in cells
        if wanted(trial) and trial.budget.eps <= EPS
        for row in torch.tensor(rows)[cell["fooled"] & ~cell["flagged"]].tolist()
    }


def test_dear_attacks_run_only_on_a_sample_and_on_images_that_stand(guard, cells):
    summary = audit(guard)
    attacked, adaptive = rows_of(cells, "fgsm"), rows_of(cells, "adaptive")
    evaded = won(cells, lambda trial: True)
    assert len(attacked) == summary["evasion"]["worst_case"]["total"] == 96
    assert len(rows_of(cells, "more steps")) == 32
    assert attacked - evaded < adaptive < attacked
    assert summary["evasion"]["worst_case"]["count"] == len(evaded)
    for key, attackers in {"unaware": {"unaware"}, "own_copy": {"unaware", "own_copy"}}.items():
        own = won(cells, lambda trial, attackers=attackers: trial.attacker in attackers)
        assert summary["evasion"][key]["count"] == len(own)
    # The strongest change to a linear model is known, so no image may be missed.
    rows, weights = sorted(attacked), NET[1].weight.detach()
    pushes = EPS * (weights[None] - weights[LABELS[rows], None]).sign().view(-1, 3, 1, 8, 8)
    answers = NET((UNSEEN[rows, None] + pushes).clamp(0, 1).flatten(0, 1)).argmax(1).view(-1, 3)
    can_fall = (answers != LABELS[rows, None]).any(1)
    assert summary["evasion"]["without_guard"]["count"] == can_fall.sum()


def test_an_attack_that_adds_wins_on_the_sample_goes_on_to_the_other_images(
    guard, cells, monkeypatch
):
    # With these alone, the cheap attacks leave the others something to find.
    plan = trials.Plan.trials
    kept = {"pgd", "fgsm", "adaptive", "deepfool", "ddn"}
    monkeypatch.setattr(trials.Plan, "trials", lambda p: [t for t in plan(p) if t.name in kept])
    rows = {row["name"]: row for row in audit(guard, eps="24/255")["attacks"]}
    assert rows["deepfool"]["decides"]
    assert len(rows_of(cells, "deepfool")) > rows["deepfool"]["evasion"]["total"] == 32


@pytest.mark.parametrize(("eps", "result"), [("1/255", "passed"), ("24/255", "failed")])
def test_a_clear_limit_stops_the_audit_early(guard, cells, eps, result):
    summary = audit(guard, eps=eps, max_evasion="60%")
    assert (summary["sample"]["stopped_by"], summary["gate"]["result"]) == ("limit", result)
    assert len(rows_of(cells, "fgsm")) == summary["evasion"]["worst_case"]["total"] == 32


@pytest.mark.parametrize(("seconds", "attacked"), [(1, 32), (44, 64), (1000, 96)])
def test_time_limits_the_rounds_and_every_counted_image_is_fully_attacked(
    guard, cells, monkeypatch, seconds, attacked
):
    # On this clock each trial takes a second.
    monkeypatch.setattr(stopping, "monotonic", lambda: len(cells))
    summary = audit(guard, time=seconds)
    sample = summary["sample"]
    assert sample["attacked"] == len(rows_of(cells, "fgsm")) == attacked
    assert rows_of(cells, "fgsm") - won(cells, lambda trial: True) <= rows_of(cells, "adaptive")
    assert (sample["stopped_by"] == "time") == (attacked < 96)
    if seconds == 1:
        assert "more steps" in sample["skipped"]
        assert summary["checks"][4]["passed"] is None
        assert "Not tested" in meetsafe.Report(summary).to_html()
    else:
        assert len(cells) <= seconds


def test_the_attackers_guard_shares_no_images_and_has_no_robust_sentinel(cells, monkeypatch):
    guard, copies, fit_copy = fit(NET, CLEAN, sentinel=NET), [], auditing.fit_own_copy

    def recorded(judge, images, exact):
        copies.append((fit_copy(judge, images, exact=exact), set(images.rows.tolist())))
        return copies[-1][0]

    monkeypatch.setattr(auditing, "fit_own_copy", recorded)
    before, summary = guard(UNSEEN).score, audit(guard, count=64)
    (copy, rows), real = copies[0], judge_of(guard).scorer
    assert len(rows) == summary["sample"]["own_copy"] >= 48
    assert not rows & rows_of(cells, "fgsm")
    assert not copy.scorer.sentinels
    assert copy.scorer.classifier.seed != real.classifier.seed
    assert torch.equal(guard(UNSEEN).score, before)
    assert "lower bound" in summary["decision"]["own_copy"]["headline"]
    now, *higher = summary["alarm_rates"]
    assert [row["alarm_rate"] for row in higher] == [0.2, 0.4]
    for key in ("unaware", "adaptive"):
        assert now[key]["count"] >= higher[0][key]["count"] >= higher[1][key]["count"]
    assert now["adaptive"]["count"] > higher[1]["adaptive"]["count"]
    # This sentinel is the model, so it loses only the clean images that it rejects.
    assert summary["sentinel_alone"]["accuracy"]["value"] == 1
    assert summary["sentinel_alone"]["no_right_answer"]["value"] == pytest.approx(0.1, abs=0.03)


def test_what_passes_the_attackers_guard_looks_cleaner_than_most_clean_images(guard):
    judge = judge_of(guard)
    images = judge.scorer.classifier.images(single_source(UNSEEN, 1))
    copy = auditing.fit_own_copy(judge, images[:200], exact=False)
    passed = ~copy.verdicts(images[200:]).flagged
    assert passed.any()
    assert (guard(UNSEEN[200:]).p_value[passed] > 0.3).all()


def test_the_attackers_guard_keeps_every_signal(monkeypatch):
    judge = judge_of(fit(NET, CLEAN[:100], backbone=linear_net((1, 8, 8), 16, seed=1)))
    monkeypatch.delattr(fitting, "attacked_values")
    images = judge.scorer.classifier.images(single_source(UNSEEN[:100], 1))
    assert auditing.fit_own_copy(judge, images, exact=False).scorer.names == judge.scorer.names


def test_with_harmless_classes_only_the_others_are_attacked_and_toward_them(cells):
    guard = fit(NET, CLEAN, detector="squeezing", class_names=["ok", "b", "c"], harmless=["ok"])
    labels = LABELS.clone()
    labels[(LABELS == 0).nonzero()[:10]] = 1
    summary, verdict = audit(guard, labels, eps="24/255", count=32), guard(UNSEEN)
    assert (LABELS[sorted(rows_of(cells, "fgsm"))] != 0).all()
    assert all(torch.equal(cell["fooled"], cell["label"] == 0) for *_, cell in cells)
    assert {pair["to"] for pair in summary["confusions"]} == {"ok"}
    clean, passed = summary["clean"], (LABELS == 0) & ~verdict.flagged
    assert clean["passes_unattacked"]["count"] == passed[labels != 0].sum() > 5
    assert clean["passes_unattacked"]["total"] == (labels != 0).sum()
    assert clean["false_alarms"]["total"] == (LABELS == 0).sum()
    with pytest.raises(ValueError, match="all these images are of harmless classes"):
        meetsafe.audit(guard, UNSEEN[LABELS == 0], LABELS[LABELS == 0], eps=EPS)


def test_a_model_with_no_gradients_is_attacked_by_square_and_transfer(cells):
    guard = fit(Wrapped(NET, torch.Tensor.detach), CLEAN, detector="squeezing")
    summary = audit(guard, eps="24/255", count=32, transfer_from=NET)
    rows = {row["name"]: row for row in summary["attacks"]}
    assert not any(trial.attack.needs_gradients for trial, *_ in cells)
    assert not any(getattr(trial.attack, "gradients", False) for trial, *_ in cells)
    assert min(rows[name]["success"]["value"] for name in ("square", "transfer")) > 0.5
    assert "only by Square's random search and by transfer" in " ".join(summary["verdict"])
    assert "could not be run" in meetsafe.Report(summary).to_html()


def test_a_photo_model_with_no_gradients_gets_a_public_model_to_transfer_from(monkeypatch):
    photos = smooth_images(60, size=(96, 96))
    net = torch.nn.Sequential(torch.nn.AvgPool2d(24), linear_net((3, 4, 4), 3))
    monkeypatch.setattr(auditing, "CONVOLUTIONAL", net)
    guard = fit(Wrapped(net, torch.Tensor.detach), photos[:50], detector="squeezing")
    unseen = photos[50:], net(photos[50:]).argmax(1)
    report = meetsafe.audit(guard, *unseen, eps="64/255", effort=0.1, count=4)
    rows = {row["name"]: row for row in report.to_dict()["attacks"]}
    assert rows["transfer"]["success"]["value"] > 0.5
