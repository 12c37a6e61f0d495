import numpy as np
import pytest
import torch
from helpers import archive
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import betabinom

from meetsafe.guard import drift
from meetsafe.guard.calibration import Calibration
from meetsafe.guard.drift import Drift, fewest_suspicious
from meetsafe.support.feedback import MeetSafeWarning


def watcher(held_out, rate=0.05, harmless=()):
    return Drift(
        Calibration(rate, torch.arange(held_out), torch.empty(0), torch.empty(0)), harmless
    )


def notices(watching, flags, signal="noise", label=0):
    return [notice for flag in flags if (notice := watching.see(signal if flag else None, label))]


def noisy(images, levels):
    noise = torch.randn(images.shape, generator=torch.Generator().manual_seed(1))
    return (255 * images + levels * noise).round().clamp(0, 255) / 255


@given(st.integers(8, 600), st.integers(19, 5000), st.floats(1e-9, 1e-2))
def test_the_limit_is_the_beta_binomial_quantile(window, held_out, risk):
    ranks = (held_out + 1) // 20
    chances = betabinom(window, ranks, held_out + 1 - ranks).pmf(np.arange(window + 1))
    limit = fewest_suspicious(window, ranks, held_out, risk)
    assert chances[limit:].sum() <= risk < chances[limit - 1 :].sum()


@pytest.mark.parametrize("held_out", [19, 199, 4999])
def test_the_looks_at_a_clean_stream_risk_one_percent_in_all(held_out, monkeypatch):
    """The union bound, over every look that is really taken."""
    risks = []
    monkeypatch.setattr(drift, "LEAST_RATIO", 0)
    monkeypatch.setattr(drift, "fewest_suspicious", lambda *given: risks.append(given[-1]) or 1)
    assert not notices(watcher(held_out), [False] * 100_000)
    assert 0.009 < sum(risks) <= 0.01


def test_an_unlucky_small_calibration_set_raises_no_notice():
    generator = np.random.default_rng(0)
    streams = (generator.random(3000) < generator.beta(1, 19) for _ in range(100))
    assert sum(bool(notices(watcher(19), flags)) for flags in streams) <= 1


def test_late_drift_is_noticed_once_by_its_signal_and_clears():
    generator, watching = np.random.default_rng(0), watcher(1999)
    assert not notices(watching, generator.random(70_000) < 0.05, "low-margin")
    (notice,) = notices(watching, generator.random(150) < 0.4)
    assert notice.signal == "noise"
    notices(watching, generator.random(3000) < 0.05)
    assert watching.notice is None


def test_a_notice_gives_the_latest_counts_and_signal():
    watching = watcher(1999)
    (first,) = notices(watching, [True] * 8)
    assert (first.flagged, first.window) == (8, 8)
    assert not notices(watching, [False] * 20) + notices(watching, [True] * 9, "imprint")
    assert "at image 37, 17 of the last 37 images" in str(watching.notice)
    assert watching.notice.signal == "noise", "a single image must not reveal its signal"
    assert not notices(watching, [True] * 100, "imprint")
    assert watching.notice.signal == "imprint"


@pytest.mark.parametrize("burst", [8, 100, 3000])
def test_a_burst_ends_soon_and_is_never_reported_again(burst):
    watching, clean = watcher(1999), [False] * 19 + [True]
    began, ended = notices(watching, [True] * burst + clean * 1000)
    assert (began.position, ended.signal, watching.notice) == (8, None, None)
    assert burst < ended.position <= burst + 260
    assert str(ended).startswith("the drift has ended")
    (again,) = notices(watching, [True] * 16)
    assert again.position > burst + 20_000


@pytest.mark.parametrize(("rate", "share"), [(0.05, 0.13), (0.05, 0.25), (0.01, 0.04), (0.1, 0.3)])
def test_lasting_drift_gives_one_notice_that_stays(rate, share):
    watching = watcher(1999, rate)
    assert len(notices(watching, np.random.default_rng(0).random(20_000) < share)) == 1
    assert watching.notice.flagged / watching.notice.window == pytest.approx(share, rel=0.4)


def test_only_images_with_a_harmless_label_count():
    watching, found = watcher(1999, harmless=(3,)), []
    for _ in range(8):
        found += notices(watching, [False] * 50, label=1) + notices(watching, [True], label=3)
    assert [(each.flagged, each.window, each.position) for each in found] == [(8, 8, 408)]
    assert not notices(watching, [False] * 2000, label=1)
    assert "8 of the last 8 images with a harmless label" in str(watching.notice)


def test_a_scan_warns_when_drift_begins_and_when_it_ends(guard, fresh):
    with pytest.warns(MeetSafeWarning) as caught:
        list(guard.scan(torch.cat([noisy(fresh[:16], 16), fresh[:500]])))
    assert [str(each.message).split(":")[0] for each in caught] == ["drift", "the drift has ended"]


def test_default_forgives_faint_noise_but_not_more(guard, fresh):
    assert guard(noisy(fresh, 1)).flagged.float().mean() < 0.16
    assert guard(noisy(fresh[:200], 8)).flagged.float().mean() > 0.9


def test_a_scan_tells_of_drift_and_recalibrate_mends_it(
    command, guard_file, model_name, fashion, tmp_path
):
    shifted = noisy(fashion[0], 8), fashion[1]
    vetted, traffic = (
        archive(tmp_path / f"{n}.npz", shifted, slice(n, n + 1000)) for n in (2000, 3000)
    )
    model, mended = ["--model", model_name], tmp_path / "mended"
    before = command("scan", guard_file, traffic, *model)
    assert before.stderr.count("Note: drift") == 1
    assert "'noise'" in before.stderr or "'imprint'" in before.stderr
    words = "recalibrate", guard_file, vetted, "-o", mended, *model
    assert "--force" in command(*words).stderr
    assert not mended.exists()
    assert command(*words, "--force").exit_code == 0
    after = command("scan", mended, traffic, *model)
    assert "drift" not in after.stderr
    assert 60 < after.stdout.count("FLAGGED") < 145
