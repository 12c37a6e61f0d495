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


def watcher(held_out, rate=0.05):
    return Drift(Calibration(rate, torch.arange(held_out), torch.empty(0), torch.empty(0)))


def notices(watching, flags, signal="noise"):
    return [notice for flag in flags if (notice := watching.see(signal if flag else None))]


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
