"""The memory layout in which convolutions run fastest."""

import torch
from torch import Tensor

# Channels-last input makes each call convert the weights, so smaller batches gain nothing.
CHANNELS_LAST_BATCH = 4


def channels_last(images: Tensor) -> Tensor:
    # `contiguous` would leave a one-channel batch with strides that read as channels-first.
    return images.clone(memory_format=torch.channels_last)
