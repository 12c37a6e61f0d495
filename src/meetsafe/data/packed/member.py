"""One entry of an archive or a table, and the limits on unpacking it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from meetsafe.support.feedback import first_line

MEBIBYTE = 2**20
MAX_MEMBER_BYTES = 256 * MEBIBYTE
# A file may unpack to this many times its size, and FREE_BYTES more.
MAX_RATIO, FREE_BYTES = 200, 64 * MEBIBYTE


@dataclass(slots=True)
class Member:
    """A file in an archive, or a row of a table.

    Attributes:
        name: Its name in results and messages.
        place: Its path in the archive. It never leads upward.
        size: Its length in bytes.
        content: Its bytes, a function that reads them, or the reason why it cannot be read.
        label: Its label, if it has one beside it.
        class_names: The names that its table gives to numbered labels.
    """

    name: str
    place: str
    size: int
    content: bytes | Callable[[], bytes] | str
    label: Any = None
    class_names: Sequence[str] | None = None

    def read(self) -> bytes:
        """Return the bytes. Raise ValueError if they cannot be read, whatever the cause."""
        if isinstance(self.content, str):
            raise ValueError(self.content)
        try:
            return self.content if isinstance(self.content, bytes) else self.content()
        except Exception as error:  # Each decompressor has its own kinds of error.
            raise unreadable(error) from error


def unreadable(error: Exception) -> ValueError:
    return ValueError(f"cannot be read: {getattr(error, 'strerror', None) or first_line(error)}")


def size_problem(size: int) -> str | None:
    limit = f"past the limit of {MAX_MEMBER_BYTES // MEBIBYTE} MiB for one file; shrink it first"
    return limit if size > MAX_MEMBER_BYTES else None


class Allowance:
    """How many bytes a file may unpack to."""

    def __init__(self, path: Path) -> None:
        self._most = FREE_BYTES + MAX_RATIO * path.stat().st_size

    def check(self, unpacked: int) -> None:
        if unpacked > self._most:
            raise ValueError(
                f"it unpacks to more than {MAX_RATIO} times its size, as a decompression bomb "
                "does; if you trust it, unpack it yourself"
            )
