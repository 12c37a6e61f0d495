"""Trying a new guard's parts against quick attacks, and keeping those that help."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from meetsafe.data.images import ImageSet
from meetsafe.detection.base import Detector
from meetsafe.detection.signals.base import Signal
from meetsafe.guard.alarm_shares import Shares, ShareSearch
from meetsafe.guard.scorer import Scorer
from meetsafe.guard.trial_attacks import attacked_sets
from meetsafe.models.classifier import Execution
from meetsafe.sentinels.robust import RobustSentinel

# At most this many small images are attacked, or this many large ones, or a quarter of all.
SMALL_IMAGES, LARGE_IMAGES, SMALL_PIXELS = 96, 48, 64 * 64
# They are scored in this many groups, each by sentinels that have not learned from that group.
FOLDS = 4
# With fewer attacked images than this in all, there is too little evidence to drop anything.
FEWEST_TO_DROP = 60
# A sentinel that is not robust is dropped if no attack is missed this much more without it.
SENTINEL_WORTH = 0.02


def attacked_values(
    scorer: Scorer,
    images: ImageSet,
    victims: NDArray[np.intp],
    execution: Execution,
    *,
    exact: bool,
) -> dict[str, Tensor]:
    """Attack the first few `victims`, and return each attack's values for its successes."""
    is_small = images.geometry.height * images.geometry.width <= SMALL_PIXELS
    count = min(SMALL_IMAGES if is_small else LARGE_IMAGES, len(images) // 4)
    if len(victims := victims[:count]) == 0:
        return {}
    folds, places = torch.arange(len(victims)).tensor_split(FOLDS), torch.from_numpy(victims)
    unbiased = [
        Scorer(
            scorer.classifier, scorer.detector, [s.without(places[rows]) for s in scorer.sentinels]
        )
        for rows in folds
    ]
    found = {}
    for name, result in attacked_sets(
        scorer.classifier, torch.cat(list(images[victims])), scorer.harmless, exact=exact
    ):
        values = torch.cat(
            [
                each.measure(batch, execution)[1]
                for each, rows in zip(unbiased, folds, strict=True)
                for batch in result.images[rows][result.success[rows]].split(images.batch_size)
                if len(batch)
            ]
        )
        if values.isfinite().all():
            found[name] = values
    return found


def chosen_parts(
    scorer: Scorer, clean: Tensor, attacked: Sequence[Tensor], rate: float
) -> tuple[Scorer, Tensor]:
    """Share the alarm rate by what each alarm catches, and drop the parts that do not help.

    Args:
        scorer: A scorer with sentinels, whose head is fitted.
        clean: The values of clean images.
        attacked: The values of each attack's images.
        rate: The alarm rate.

    Returns:
        A scorer of the parts that are kept, and the share for each of its alarms. Its head must
        be fitted again if a signal was dropped.
    """
    groups, robust = scorer.alarm_groups, scorer.robust_alarms
    alarms = [scorer.unscaled_alarms(values) for values in (clean, *attacked)]
    search = ShareSearch(alarms[0], alarms[1:], rate, range(len(groups))[robust])

    def best(names: set[str]) -> Shares:
        kept = [i for i, group in enumerate(groups) if names.issuperset(group)]
        return search.best([i for i in kept if i not in range(len(groups))[robust]])

    names = set(scorer.names)
    shares = best(names)
    for own, worth in _optional(scorer) if sum(map(len, attacked)) >= FEWEST_TO_DROP else ():
        # Signals that are summed with this one go with it.
        fewer = names - {name for group in groups if set(group) & set(own) for name in group}
        is_last = not fewer & set(scorer.detector.names)
        if (
            not is_last
            and (search.missed(others := best(fewer)) - search.missed(shares)).max() < worth
        ):
            names, shares = fewer, others
    signals = [s for s in _signals(scorer) if names.issuperset(s.names)]
    sentinels = [s for s in scorer.sentinels if names.issuperset(s.names)]
    kept = Scorer(
        scorer.classifier, Detector(signals, scorer.detector.head), sentinels, scorer.harmless
    )
    return kept, clean.new_tensor([shares[alarm] for alarm in sorted(shares)])


def _signals(scorer: Scorer) -> list[Signal]:
    return [signal for signal in scorer.detector.signals if isinstance(signal, Signal)]


def _optional(scorer: Scorer) -> list[tuple[Sequence[str], float]]:
    """List the names of each part that may be dropped, with the gain that it must bring.

    Beside robust sentinels alone nothing is dropped, since every signal slows an attacker who
    knows the guard.
    """
    pretrained = [s for s in scorer.sentinels if not isinstance(s, RobustSentinel)]
    signals = [s for s in _signals(scorer) if pretrained and s.least_worth]
    return [(s.names, s.least_worth) for s in signals] + [
        (s.names, SENTINEL_WORTH) for s in pretrained
    ]
