"""Whether any of the user's code can run between our own calls."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

in_command = ContextVar("in command", default=False)


@contextmanager
def running_command() -> Iterator[None]:
    """Declare that a command is running, so that nobody else can change the models it loads."""
    token = in_command.set(True)
    try:
        yield
    finally:
        in_command.reset(token)
