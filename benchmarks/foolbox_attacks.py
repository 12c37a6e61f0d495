"""Attacked images from foolbox at its default settings, as they would be saved: on the 8-bit grid."""

import copy

import foolbox
import torch
from torch import Tensor, nn

BATCH = 50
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
    return torch.cat([model(batch).argmax(1) for batch in images.split(BATCH)]) != labels


def stretched(model: nn.Module, clean: Tensor, found: Tensor, labels: Tensor) -> Tensor:
    """Grow each least-norm change until it survives rounding."""
    images = to_8_bits(found)
    for times in range(1, MAX_STRETCHES + 1):
        lost = ~fooled(model, images, labels)
        if not lost.any():
            break
        images[lost] = to_8_bits(clean + STRETCH**times * (found - clean))[lost]
    return images


def attacked(
    model: nn.Module, clean: Tensor, labels: Tensor, name: str, eps: float | None
) -> Tensor:
    """The attacked images that still fool the model once rounded."""
    torch.manual_seed(0)
    frozen = copy.deepcopy(model).eval().requires_grad_(False)
    target = foolbox.PyTorchModel(frozen.to(memory_format=torch.channels_last), bounds=(0, 1))
    results = []
    for images, classes in zip(clean.split(BATCH), labels.split(BATCH), strict=True):
        _, found, _ = PEERS[name]()(target, images, classes, epsilons=eps)
        if eps is None:
            results.append(stretched(model, images, found, classes))
        else:
            # Rounding the change toward zero would weaken it; nearest keeps the peer's strength.
            results.append(to_8_bits(found))
    images = torch.cat(results)
    return images[fooled(model, images, labels)]
