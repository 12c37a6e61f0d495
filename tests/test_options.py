import pytest
from helpers import fit, scorer_of
from torch import nn

import meetsafe
from meetsafe.api.options import AttackOptions, DetectorOptions, SentinelOptions
from meetsafe.extend import ATTACKS, DETECTORS
from meetsafe.models import assets
from meetsafe.models.classifier import InputOptions


def test_every_option_is_declared_for_editors():
    def of(registry):
        return {option for name in registry for option in registry.options(name)}

    about_model = InputOptions.__annotations__.keys()
    assert DetectorOptions.__annotations__.keys() == of(DETECTORS)
    assert AttackOptions.__annotations__.keys() == of(ATTACKS) | about_model
    assert SentinelOptions.__annotations__.keys() == {
        f"sentinel_{name}" for name in about_model - {"depth"}
    }


def test_a_misspelled_option_gets_the_nearest_name(model, clean):
    for wrong, right in [("meen", "mean"), ("sentinel_sise", "sentinel_size"), ("veiw", "view")]:
        with pytest.raises(ValueError, match=f"'{wrong}'; did you mean '{right}'"):
            fit(model, clean, **{wrong: 0.5})
    with pytest.raises(ValueError, match="did you mean 'steps'"):
        meetsafe.attack(model, clean[:1], [0], eps=0.1, step=3)


@pytest.mark.parametrize("detector", ["lrd", "exm", "bayes"])
def test_a_layer_may_be_named_by_its_number(clean, model, detector):
    net = nn.Sequential(nn.AvgPool2d(3, 1, 1), model)
    assert "0" in scorer_of(fit(net, clean[:80], detector=detector, layer=0)).detector.layers


def test_a_sentinel_keeps_its_own_batch_size(model, clean):
    network, sizes = assets.model(), []
    guard = fit(model, clean[:80], sentinel=network, sentinel_batch_size=7, exact=True)
    network.register_forward_pre_hook(lambda module, inputs: sizes.append(len(inputs[0])))
    guard(clean[:20])
    assert sizes == [7, 7, 6]


@pytest.mark.parametrize("name", DETECTORS)
def test_fitting_leaves_settings_as_they_were_given(guards, name):
    pairs = zip(DETECTORS.make(name).signals, scorer_of(guards[name]).detector.signals, strict=True)
    for new, fitted in pairs:
        assert all(getattr(new, each) == getattr(fitted, each) for each in new.settings)


def test_a_guard_shows_only_its_documented_names(guard):
    public = {name for name in dir(guard) if not name.startswith("_")}
    methods = {"as_module", "recalibrate", "save", "scan", "summary"}
    assert public == methods | {
        "alarm_interval",
        "alarm_rate",
        "class_names",
        "harmless",
        "threshold",
    }
