import pytest
import torch
from helpers import fit, fit_as_own_sentinel, linear_net, scorer_of, smooth_images
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import beta, binom, norm

import meetsafe
from meetsafe.attacks.budget import Budget
from meetsafe.auditing import certification
from meetsafe.auditing.runs import Run
from meetsafe.data.sources import ArraySource
from meetsafe.ops.certificates import Vote, most_hits
from meetsafe.ops.margins import margin
from meetsafe.sentinels.certificate import CHANCE, DRAWS, REQUIRED
from meetsafe.team import ALONE

SMOOTHING, EPS = 0.12, 0.15
NET, IMAGES = linear_net((3, 8, 8), 2), smooth_images(420, size=(8, 8))
UNSEEN = IMAGES[300:]


@pytest.fixture(scope="module")
def smoothed():
    return fit_as_own_sentinel(NET, IMAGES[:300], 0.2, smoothing=SMOOTHING)


@given(st.integers(1, 64), st.floats(0, 4), st.floats(1e-9, 0.1))
def test_the_safe_share_gives_just_the_chance_asked_for(required, deviations, chance):
    nearby = norm.cdf(norm.ppf(Vote(64, required).safe_share(deviations, chance)) + deviations)
    assert binom.sf(required - 1, 64, nearby) == pytest.approx(chance, rel=1e-5)


@given(st.integers(10, 3000), st.floats(1e-3, 0.5))
def test_most_hits_is_where_clopper_pearson_crosses_the_share(samples, share):
    hits = most_hits(samples, share, 1e-3)
    assert hits < 0 or beta.isf(1e-3, hits + 1, samples - hits) <= share
    assert beta.isf(1e-3, hits + 2, samples - hits - 1) > share


def test_on_a_linear_model_certificates_are_true_and_nearly_tight(smoothed):
    labels, images = (
        NET(UNSEEN).argmax(1),
        scorer_of(smoothed).classifier.images(ArraySource(UNSEEN, 3)),
    )
    certifier = certification.certifier_for(scorer_of(smoothed), Budget("l2", EPS))
    certified = certification.certified(certifier, images, labels, Run(None, {}, 0, ALONE))
    # The best attack is a step along the weights, and with two classes support is 0.85 margins.
    length = float((NET[1].weight[0] - NET[1].weight[1]).detach().norm())
    best = margin(NET(UNSEEN), 1 - labels).detach() + EPS * length
    needed = scorer_of(smoothed).sentinels[0].needed_support(smoothed.threshold)
    accepted = norm.cdf((best - needed / 0.85) / (SMOOTHING * length))
    chances = torch.tensor(binom.sf(REQUIRED - 1, DRAWS, accepted))
    assert 10 < certified.sum() < len(certified) - 10
    assert (chances[certified] <= CHANCE).all()
    assert certified[chances < 1e-16].all()


def test_the_guard_votes_as_the_theorem_assumes(smoothed):
    """Copies of one image that differ in their last bits pass as often as a binomial says."""
    length = float((NET[1].weight[0] - NET[1].weight[1]).detach().norm())
    copies = UNSEEN[:1] * 0.5 + 0.25 + 1e-6 * torch.rand(600, 3, 8, 8)
    middle = 0.85 * NET(copies).detach().diff().abs().mean()
    found = -smoothed(copies).signals["sentinel"]
    for share in (0.7, 0.8):
        needed = middle - 0.85 * SMOOTHING * length * norm.ppf(share)
        expected = binom.sf(REQUIRED - 1, DRAWS, share)
        assert float((found >= needed).float().mean()) == pytest.approx(expected, abs=0.06)


def test_a_smoothed_guard_repeats_itself_in_any_batch(smoothed):
    assert torch.allclose(smoothed(UNSEEN[3]).score, smoothed(UNSEEN).score[3], atol=1e-3)


def test_the_audit_brackets_evasion(smoothed):
    labels = NET(UNSEEN).argmax(1)
    report = meetsafe.audit(
        smoothed, UNSEEN, labels, norm="l2", eps=EPS, effort="quick", count=20, certify=True
    )
    summary = report.to_dict()
    assert 0 < report.evasion <= summary["certificate"]["bound"]["value"] < 1
    assert summary["certificate"]["beaten"] == 0
    assert summary["sentinel_alone"]["accuracy"]["value"] > 0.9
    assert summary["sentinel_alone"]["evasion"]["total"] == 20
    assert "Proven: no attack at l2 0.15" in repr(report)
    assert "Evasion, proven at most" in report.to_html()


def test_what_cannot_be_certified_is_refused_at_once(smoothed):
    unsmoothed = fit(NET, IMAGES[:300], sentinel=NET)
    for guard, norm_name, eps, message in [
        (unsmoothed, "l2", 0.1, "smoothed sentinel"),
        (smoothed, "linf", 0.1, "l2 budgets"),
        (smoothed, "l2", 5, "can certify nothing"),
    ]:
        with pytest.raises(ValueError, match=message):
            meetsafe.audit(
                guard, UNSEEN, NET(UNSEEN).argmax(1), norm=norm_name, eps=eps, certify=True
            )
