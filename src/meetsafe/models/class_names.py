"""The class names that a model carries with it."""

import re
from collections.abc import Mapping
from typing import Any

from torch import nn


def real_names(names: Any) -> list[str] | None:
    """Return a list of names, or a mapping from indices, as a list. Placeholders give None."""
    if isinstance(names, Mapping):
        by_index = {str(index): name for index, name in names.items()}
        names = [by_index.get(str(index)) for index in range(len(names))]
    if not isinstance(names, list | tuple) or not all(isinstance(n, str) and n for n in names):
        return None
    patterns = ((rf"(?i)(label|class)[_ ]?{index}", name) for index, name in enumerate(names))
    return None if all(re.fullmatch(*pair) for pair in patterns) else list(names)


def carried_names(module: nn.Module) -> list[str] | None:
    """Return the names in a Hugging Face model's config, or in a timm model's."""
    timm_config = getattr(module, "pretrained_cfg", None)
    if isinstance(timm_config, dict):
        return real_names(timm_config.get("label_names"))
    return real_names(getattr(getattr(module, "config", None), "id2label", None))
