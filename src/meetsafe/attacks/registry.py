"""Every attack, by name."""

from meetsafe.attacks.adaptive import Adaptive
from meetsafe.attacks.apgd import Apgd
from meetsafe.attacks.base import Attack
from meetsafe.attacks.cw import CarliniWagner
from meetsafe.attacks.ddn import Ddn
from meetsafe.attacks.deepfool import DeepFool
from meetsafe.attacks.fgsm import Fgsm
from meetsafe.attacks.perc_al import PercAl
from meetsafe.attacks.pgd import Pgd
from meetsafe.attacks.shadow import Shadow
from meetsafe.attacks.square import Square
from meetsafe.support.registry import Registry

ATTACKS: Registry[Attack] = Registry(
    "attack",
    {
        "fgsm": Fgsm,
        "pgd": Pgd,
        "apgd": Apgd,
        "deepfool": DeepFool,
        "ddn": Ddn,
        "cw": CarliniWagner,
        "perc-al": PercAl,
        "shadow": Shadow,
        "square": Square,
        "adaptive": Adaptive,
    },
    may_be_zero=("queries", "targets"),
)
