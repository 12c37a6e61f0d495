"""Attacked images from foolbox at its default settings, rounded to 8 bits as a file would be."""

import copy
from dataclasses import dataclass

import foolbox
import torch
from torch import Tensor, nn

BATCH_VALUES = 800_000
STRETCH, MAX_STRETCHES = 1.1, 60

PEERS = {
    "FGSM": foolbox.attacks.FGSM,
    "PGD": foolbox.attacks.LinfPGD,
    "PGD l2": foolbox.attacks.L2PGD,
    "DeepFool": foolbox.attacks.L2DeepFoolAttack,
    "DDN": foolbox.attacks.DDNAttack,
}


def to_8_bits(images: Tensor) -> Tensor:
    return (images.clamp(0, 1) * 255).round() / 255


@torch.no_grad()
def fooled(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    return model(images).argmax(1) != labels


def stretched(model: nn.Module, clean: Tensor, found: Tensor, labels: Tensor) -> Tensor:
    """Grow each least-norm change by a tenth at a time until it survives rounding."""
    images, lost = to_8_bits(found), torch.ones(len(found), dtype=torch.bool)
    for times in range(1, MAX_STRETCHES + 1):
        lost[lost.clone()] = ~fooled(model, images[lost], labels[lost])
        if not lost.any():
            break
        images[lost] = to_8_bits(clean + STRETCH**times * (found - clean))[lost]
    return images


@dataclass(frozen=True)
class PeerAttack:
    title: str
    peer: str
    eps: float | None = None
    stretch: bool = False

    def successes(self, model: nn.Module, clean: Tensor, labels: Tensor, wanted: int) -> Tensor:
        """Attack correctly classified images until `wanted` still fool the model once rounded."""
        torch.manual_seed(0)
        frozen = copy.deepcopy(model).eval().requires_grad_(False)
        target = foolbox.PyTorchModel(frozen.to(memory_format=torch.channels_last), (0, 1), "cpu")
        size, kept = min(100, BATCH_VALUES // clean[0].numel()), []
        for batch, truth in zip(clean.split(size), labels.split(size), strict=True):
            right = ~fooled(model, batch, truth)
            images, classes = batch[right], truth[right]
            if right.any():
                _, found, _ = PEERS[self.peer]()(target, images, classes, epsilons=self.eps)
                found = stretched(model, images, found, classes) if self.stretch else found
                kept += list(to_8_bits(found)[fooled(model, to_8_bits(found), classes)])
            if len(kept) >= wanted:
                break
        return torch.stack(kept)
