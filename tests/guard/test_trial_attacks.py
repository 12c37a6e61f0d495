import pytest
import torch
from helpers import Wrapped, classifier_of, linear_net, smooth_images

from meetsafe.attacks.ddn import Ddn
from meetsafe.guard.trial_attacks import attacked_sets


def tried(net, images):
    with torch.no_grad():
        found = attacked_sets(classifier_of(net, images), images, (), exact=True)
        return [name.split()[0] for name, _ in found]


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, RuntimeError, ValueError])
def test_an_attack_that_fails_is_not_dropped_in_silence(monkeypatch, error):
    def search(self, task):
        raise error("it broke")

    monkeypatch.setattr(Ddn, "search", search)
    with pytest.raises(error, match="it broke"):
        tried(linear_net((3, 16, 16), 4), smooth_images(12))


def test_only_what_the_model_rules_out_is_skipped():
    net, images = linear_net((2, 16, 16), 4), smooth_images(12, channels=2)
    assert tried(net, images) == ["FGSM", "PGD", "DDN", "augmented", "coarse"]
    net.requires_grad_(False)
    assert tried(Wrapped(net, lambda logits: torch.from_numpy(logits.numpy())), images) == []
