import pytest
import torch
from helpers import Wrapped, classifier_of, fit, linear_net, smooth_images, task_on
from torch import nn

import meetsafe
from meetsafe.attacks.adaptive import Adaptive
from meetsafe.attacks.budget import Budget
from meetsafe.attacks.descent import orthogonal, selective
from meetsafe.attacks.objective import Response
from meetsafe.attacks.square import Square
from meetsafe.detection.base import Detector
from meetsafe.detection.heads.tail_maximum import TailMaximum
from meetsafe.detection.registry import DETECTORS
from meetsafe.detection.signals.base import Signal
from meetsafe.models import assets
from meetsafe.ops.margins import margin, margins
from meetsafe.sentinels.objective import SentinelObjective


@pytest.fixture(scope="module")
def few(correct):
    return correct[0][:16], correct[1][:16]


def evasion(guard, few, method="adaptive", **options):
    result = meetsafe.attack(guard, *few, method, norm="linf", eps="40/255", **options)
    return result.success.double().mean()


@pytest.mark.parametrize("name", DETECTORS)
def test_it_evades_every_detector(guards, few, name):
    assert evasion(guards[name], few, steps=50, queries=0) > 0.9


def test_it_beats_an_attacker_who_ignores_the_guard(guard, model, few):
    unaware = meetsafe.attack(model, *few, "pgd", eps="40/255")
    assert guard(unaware.images).flagged.all()


def test_equation_8_returns_an_evasion_or_the_clean_image(guards, few):
    guard, options = (
        guards["squeezing"],
        {"steps": 60, "rounds": 3, "weight": 1.0, "step_size": 0.1},
    )
    result = meetsafe.attack(guard, *few, "cw", **options)
    assert result.success.sum() >= 8
    assert torch.equal(result.images[~result.success], few[0][~result.success])


def test_it_finds_the_one_class_that_passes(model, clean, few, monkeypatch):
    class OnlyBags(Signal):
        names = ("not-a-bag",)

        def forward(self, images, trace, classifier):
            return (trace.label != 8).float()[:, None]

    monkeypatch.setitem(DETECTORS, "bags", lambda: Detector([OnlyBags()], TailMaximum()))
    guard = fit(model, clean[model(clean).argmax(1) == 8], detector="bags")
    others = [part[few[1] != 8] for part in few]
    assert evasion(guard, others, "pgd") < 0.5
    assert evasion(guard, others, steps=30, queries=0) > 0.9


def test_square_takes_over_when_gradients_are_masked(model, clean, few):
    guard = fit(Wrapped(model, torch.Tensor.detach), clean[:200], detector="lrd", layer="logits")
    assert evasion(guard, few, steps=5, queries=0) < 0.3
    assert evasion(guard, few, steps=5, queries=500) > 0.5


@pytest.mark.filterwarnings("ignore::meetsafe.MeetSafeWarning")
def test_a_random_model_is_attacked_through_its_noise(model, few):
    net = nn.Sequential(Wrapped(nn.Identity(), lambda x: x + 0.05 * torch.randn_like(x)), model)
    first, again = (
        meetsafe.attack(net, *few, "adaptive", eps="40/255", steps=10, queries=0) for _ in range(2)
    )
    assert torch.equal(first.images, again.images)
    assert first.success.double().mean() > 0.9


@pytest.mark.parametrize(
    ("rule", "lead", "expected"),
    [
        (selective, -1, [1, 0]),
        (selective, 1, [-1, -1]),
        (orthogonal, -1, [0.5, -0.5]),
        (orthogonal, 1, [0, -1]),
    ],
)
def test_rules_by_hand(rule, lead, expected):
    leaf = torch.zeros(1, 1, 1, 2, requires_grad=True)
    first, second = leaf.view(2, 1, 1)
    response = Response(torch.cat([0 * first, lead + first], 1), 1 + first + second)
    task = task_on(None, leaf.detach(), torch.tensor([0]), Budget("l2", 1))
    assert rule(task, response, leaf)[1].flatten().tolist() == pytest.approx(expected, abs=1e-6)


def test_a_noise_floor_on_flat_backgrounds_does_not_stall_the_search(model, clean, few):
    def line_art(images):
        return (images > 0.3).float()

    guard, images = fit(model, line_art(clean[:400])), line_art(few[0][:10])
    labels, options = guard(images).label, {"steps": 30, "queries": 0, "targets": 1}
    result = meetsafe.attack(guard, images, labels, "adaptive", norm="l2", eps=4, **options)
    assert result.success.sum() >= 8


def test_two_robust_sentinels_are_moved_together():
    """Each linear sentinel reads half of the image, so the least change for both is known."""
    images, eps = smooth_images(40, 1) * 0.6 + 0.2, 0.4
    nets = [linear_net((1, 16, 16), 2, seed) for seed in (1, 2)]
    for net, unread in zip(nets, (slice(128), slice(128, None)), strict=True):
        net[1].weight.data[:, unread] = 0
    labels, parts, needed = torch.zeros(40, dtype=torch.long), [], []
    for net in nets:
        slope, support = (
            (net[1].weight[1] - net[1].weight[0]).norm(),
            margin(net(images), labels + 1),
        )
        threshold = float((support + 0.25 * slope).median().detach())
        needed.append(((threshold - support) / slope).relu())
        parts.append(alone(net, images, threshold))
    least, budget = torch.hypot(*needed), Budget("l2", eps, quantised=False)
    task = task_on(SentinelObjective.all_of(parts), images, labels, budget)
    found = Adaptive(30, 0).attempt(task).images
    passes = torch.stack(
        [margin(n(found), labels + 1) >= p.threshold for n, p in zip(nets, parts, strict=True)]
    )
    assert ((torch.stack(needed) > 0).all(0) & (least < 0.97 * eps)).sum() >= 3
    assert passes.all(0)[least < 0.97 * eps].all()
    assert not passes.all(0)[least > eps].any()


def alone(net, images, threshold, seen=None):
    def scores(batch, execution):
        if seen is not None:
            seen.append(len(batch))
        return margins(net(batch))

    return SentinelObjective(classifier_of(net, images), scores, threshold, 1)


def test_every_robust_sentinel_of_a_guard_is_in_its_robust_part(model, clean, fresh):
    guard = fit(model, clean[:200], sentinel=[assets.SENTINEL, assets.model()])
    task = task_on(guard, fresh[:200], model(fresh[:200]).argmax(1), Budget("l2", 1))
    task = task.with_goal(targets=model(task.clean).topk(2).indices[:, 1])
    passes = task.respond(task.clean).robust_alarms <= 0
    part = task.against(task.objective.robust_part)
    assert passes.shape == (200, 2)
    assert (passes[:, 0] & ~passes[:, 1]).any()
    assert torch.equal(part.respond(task.clean).alarms[:, 0] <= 0, passes.all(1))


def test_a_hopeless_image_costs_little():
    net, images, seen = linear_net((3, 16, 16), 10), smooth_images(8), []
    task = task_on(
        alone(net, images, 1e3, seen), images, net(images).argmax(1), Budget("linf", 0.02)
    )
    assert not Adaptive().attempt(task).success.any()
    assert sum(seen) / len(images) < 100


def test_square_does_not_give_up_on_a_sentinel_that_masks_its_gradients(model, few):
    masked = alone(Wrapped(model, torch.Tensor.detach), few[0], 0.0)
    task = task_on(masked, *few, Budget("linf", 20 / 255))
    patient = task.confirmed(task.budget.admit(Square(400).search(task), task.clean))
    assert patient.sum() >= 8
    assert Adaptive(5, 400).attempt(task).success.sum() >= patient.sum() - 1


@pytest.fixture(scope="module")
def one_way(clean):
    return fit(assets.model(), clean[:800], sentinel=assets.SENTINEL, harmless=[0, 6])


def test_a_guard_with_harmless_classes_is_attacked_toward_them(one_way, few):
    result = meetsafe.attack(one_way, *few, "adaptive", eps="40/255", steps=20, queries=0)
    verdict, harmless = one_way(result.images), torch.tensor([0, 6])
    others = ~torch.isin(few[1], harmless)
    assert result.success.any()
    assert torch.equal(
        result.success, torch.isin(verdict.label, harmless) & ~verdict.flagged & others
    )


def test_no_alarm_stands_in_the_way_of_a_class_that_is_never_flagged(one_way, model, few):
    others = [part[few[1] != 8] for part in few]
    options = {"eps": "60/255", "target": 8, "steps": 20, "queries": 0}
    bare, guarded = (meetsafe.attack(v, *others, "adaptive", **options) for v in (model, one_way))
    assert bare.success.all()
    assert guarded.success.all()
