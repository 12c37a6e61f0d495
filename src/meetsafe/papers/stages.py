"""What the reproductions share: their alarm rate, and how a stage's work is divided."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from meetsafe.support.feedback import no_display, progress, progress_display
from meetsafe.team import Team

Unit = TypeVar("Unit")
Done = TypeVar("Done")

ALARM_RATE = 0.1


def stage(
    team: Team, title: str, work: Callable[[Unit], Done], units: Sequence[Unit]
) -> dict[Unit, Done]:
    """Share the units out under one progress bar, in place of the many bars within them."""
    with progress(title, len(units)) as advance:

        def quietly(unit: Unit) -> Done:
            display = progress_display.set(no_display)
            try:
                return work(unit)
            finally:
                progress_display.reset(display)
                advance(team.size)

        return dict(zip(units, team.share(quietly, units), strict=True))
