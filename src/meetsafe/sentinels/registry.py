"""Every kind of sentinel, by its name in guard files. A guard lists them in this order."""

from meetsafe.sentinels.backbone import BackboneSentinel
from meetsafe.sentinels.base import Sentinel
from meetsafe.sentinels.robust import RobustSentinel

SENTINELS: dict[str, type[Sentinel]] = {"robust": RobustSentinel, "backbone": BackboneSentinel}
