"""What probing a module found out about it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from meetsafe.models.classifier.layers import INPUT, LOGITS, Layer, main_blocks
from meetsafe.models.classifier.outputs import OutputForm


@dataclass(frozen=True)
class Description:
    """The facts about a module that decide how it must be run.

    Attributes:
        form: Whether the module returns logits or probabilities.
        outputs: How many numbers it returns for an image. A single one stands for two classes.
        is_random: Whether its answers vary from call to call in eval mode.
        batch_dependent: Whether an image's answer depends on the other images in its batch.
        layers: Every layer whose output can be read, by name.
        place: Which of the tensors that it returns holds its scores.
    """

    form: OutputForm = "logits"
    outputs: int = 0
    is_random: bool = False
    batch_dependent: bool = False
    layers: Mapping[str, Layer] = field(default_factory=dict)
    place: int = 0

    @property
    def blocks(self) -> list[str]:
        """The layers worth reading when the user names none."""
        return main_blocks(self.layers, self.outputs)

    @property
    def head_input(self) -> str:
        """The layer that feeds the last linear layer, or the logits if there is no such layer."""
        outputs = (name for name, layer in self.layers.items() if layer.shape == (self.outputs,))
        heads = [name + INPUT for name in outputs if name + INPUT in self.layers]
        return heads[-1] if heads else LOGITS

    @property
    def last_feature_map(self) -> str:
        """The last layer that has spatial positions, or else the head's input."""
        maps = [name for name, layer in self.layers.items() if math.prod(layer.shape) > layer.width]
        return maps[-1] if maps else self.head_input
