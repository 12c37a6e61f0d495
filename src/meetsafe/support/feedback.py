"""What the library tells its user while it works: warnings and progress."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

Advance = Callable[[int], None]
ProgressDisplay = Callable[[str, int | None], AbstractContextManager[Advance]]

SHOWN_IN_LISTS = 5


class MeetSafeWarning(UserWarning):
    """A problem with the input that does not stop the work, but may affect the result."""


def warn(message: str) -> None:
    warnings.warn(message, MeetSafeWarning, stacklevel=2)


def short_list(items: Iterable[object]) -> str:
    """List the first few items, and say how many more there are."""
    words = [str(item) for item in items]
    hidden = len(words) - SHOWN_IN_LISTS
    return ", ".join(words[:SHOWN_IN_LISTS]) + (f" and {hidden} more" if hidden > 0 else "")


def first_line(error: BaseException) -> str:
    """Return the start of another library's error, short enough to quote in one of ours."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:200]


@contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    """Turn an ImportError into a ValueError that names the extra to install."""
    try:
        yield
    except ImportError as error:
        advice = f"install meetsafe's [{extra}] extra: {first_line(error)}"
        raise ValueError(f"this needs a package that is missing; {advice}") from error


def no_display(description: str, total: int | None) -> AbstractContextManager[Advance]:
    return nullcontext(lambda amount: None)


progress_display: ContextVar[ProgressDisplay] = ContextVar("progress", default=no_display)


def progress(description: str, total: int | None) -> AbstractContextManager[Advance]:
    """Show a progress bar if a display is set. Call the yielded function with each amount done."""
    return progress_display.get()(description, total)
