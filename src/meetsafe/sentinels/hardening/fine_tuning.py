"""Adversarial fine-tuning of a pretrained backbone."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from meetsafe.data.geometry import Geometry
from meetsafe.models.classifier.tuning import has_bfloat16, unfuse_attention
from meetsafe.models.fine_tuned import FineTuned
from meetsafe.ops.warps import zoomed
from meetsafe.sentinels.hardening.trainer import Lesson, SentinelTrainer
from meetsafe.team import Team

# Images with a side under this are shifted but not zoomed, which would blur them too much.
SMALL_SIDE = 64
# Transformers need a far lower learning rate than convolutional networks.
TRANSFORMER_RATE, CONVOLUTION_RATE, HEAD_RATE = 5e-5, 3e-4, 2e-4
# The weights that embed patches are tiny, and the full rate would wreck them.
STEM_SHARE = 0.1
WARMUP, DECAY = 0.08, 0.7
# How much the distance from the backbone's own features counts, beside the cross-entropy.
ANCHORING = 5.0
# The smallest crop that is enlarged to a whole image, as a share of its side.
SMALLEST_CROP = 0.6


def batch_size(geometry: Geometry) -> int:
    """Small images come in larger batches, or updating the weights would take much of the time."""
    return 32 if min(geometry.shape[1:]) >= SMALL_SIDE else 64


def working_copy(network: FineTuned) -> FineTuned:
    """Return the network to compute with: a bfloat16 copy with the same head, if that is faster.

    Autocast would cast every weight in every pass, and keep the activations in float32.
    """
    if not has_bfloat16(device := network.mean.device):
        return network
    working = copy.deepcopy(network, {id(network.head): network.head})
    working.body.bfloat16()
    if device.type == "cpu":
        unfuse_attention(working)
    return working


class AnchoredLoss(nn.Module):
    """The cross-entropy, plus the distance from the features that the clean image had at first.

    Those features teach far more about an image than its class does, so that few images and steps
    go a long way (Schlarmann et al. 2024, https://arxiv.org/abs/2402.12336).
    """

    def __init__(self, network: FineTuned, centre: Tensor) -> None:
        super().__init__()
        self.network, self.centre = network, centre

    def forward(self, images: Tensor, targets: Tensor) -> Tensor:
        """`targets` has each image's class probabilities, and then its features."""
        labels, anchors = targets.tensor_split([-len(self.centre)], 1)
        features = self.network.features(images)
        similarity = F.cosine_similarity(features - self.centre, anchors - self.centre)
        distance = (1 - similarity).mean()
        return F.cross_entropy(self.network.head(features), labels) + ANCHORING * distance


class BackboneTrainer(SentinelTrainer):
    """AdamW keeps float32 weights, which `working_copy` follows. Batch norms stay as they are."""

    def __init__(self, network: FineTuned, lesson: Lesson, team: Team) -> None:
        self.working = working = working_copy(network.eval().requires_grad_())
        self.features = lesson.features.to(network.mean.device)
        is_transformer = hasattr(network.body, "set_input_size")
        rate = TRANSFORMER_RATE if is_transformer else CONVOLUTION_RATE
        stem = dict.fromkeys(w for n, w in network.named_parameters() if ".patch_embed." in n)
        groups = [
            {"params": [w for w in network.body.parameters() if w not in stem], "lr": rate},
            {"params": list(stem), "lr": STEM_SHARE * rate},
            {"params": network.head.parameters(), "lr": HEAD_RATE},
        ]
        optimiser = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)
        self._pairs = list(zip(network.body.parameters(), working.body.parameters(), strict=True))
        optimiser.register_step_pre_hook(self._take_gradients)
        optimiser.register_step_post_hook(self._give_weights)
        loss = AnchoredLoss(working, self.features.mean(0, dtype=torch.float32))
        super().__init__(network, loss, [optimiser], lesson, team, mixed_precision=False)

    def rate(self, done: float) -> float:
        return min(0.05 + done / WARMUP, 1.0, (1 - done) / DECAY)

    def inputs(self, images: Tensor, rows: Tensor, done: float) -> tuple[Tensor, Tensor]:
        if min(images.shape[2:]) >= SMALL_SIDE:
            images = zoomed(images, SMALLEST_CROP)
        attacked, targets = super().inputs(images, rows, done)
        return attacked, torch.cat([targets, self.features[rows]], 1)

    def _take_gradients(self, *_: Any) -> None:
        for own, working in self._pairs:
            if (gradient := working.grad) is not None:
                working.grad = None
                own.grad = gradient.float()
        nn.utils.clip_grad_norm_([own for own, _ in self._pairs], 1.0, foreach=True)

    @torch.no_grad()
    def _give_weights(self, *_: Any) -> None:
        for own, working in self._pairs:
            working.copy_(own)
