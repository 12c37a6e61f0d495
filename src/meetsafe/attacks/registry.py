"""Every attack, by name. The command line imports this file, so it must not import PyTorch."""

from typing import TYPE_CHECKING

from meetsafe.support.registry import Registry

if TYPE_CHECKING:
    from meetsafe.attacks.base import Attack

ATTACKS: "Registry[Attack]" = Registry(
    "attack",
    {
        "fgsm": "meetsafe.attacks.fgsm:Fgsm",
        "pgd": "meetsafe.attacks.pgd:Pgd",
        "apgd": "meetsafe.attacks.apgd:Apgd",
        "deepfool": "meetsafe.attacks.deepfool:DeepFool",
        "ddn": "meetsafe.attacks.ddn:Ddn",
        "cw": "meetsafe.attacks.cw:CarliniWagner",
        "perc-al": "meetsafe.attacks.perc_al:PercAl",
        "shadow": "meetsafe.attacks.shadow:Shadow",
        "square": "meetsafe.attacks.square:Square",
        "adaptive": "meetsafe.attacks.adaptive:Adaptive",
        "augmented": "meetsafe.attacks.field.augmented:Augmented",
        "diverse": "meetsafe.attacks.field.augmented:Diverse",
        "smooth": "meetsafe.attacks.field.augmented:Smooth",
        "coarse": "meetsafe.attacks.field.augmented:Coarse",
        "transfer": "meetsafe.attacks.field.transfer:Transfer",
        "universal": "meetsafe.attacks.field.universal:Universal",
        "patch": "meetsafe.attacks.field.patch:Patch",
        "universal-patch": "meetsafe.attacks.field.patch:UniversalPatch",
        "sparse": "meetsafe.attacks.field.sparse:Sparse",
        "spatial": "meetsafe.attacks.field.spatial:Spatial",
        "colour": "meetsafe.attacks.field.colour:Colour",
        "corruption": "meetsafe.attacks.field.corruption:Corruption",
    },
    may_be_zero=("queries", "targets"),
)
