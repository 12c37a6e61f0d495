"""Every attack, by name."""

from meetsafe.attacks.base import Attack
from meetsafe.attacks.ddn import Ddn
from meetsafe.attacks.fgsm import Fgsm
from meetsafe.attacks.pgd import Pgd
from meetsafe.registry import Registry

ATTACKS: Registry[Attack] = Registry("attack", {"fgsm": Fgsm, "pgd": Pgd, "ddn": Ddn})
