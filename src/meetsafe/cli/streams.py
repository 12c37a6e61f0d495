"""Standard streams that do not end a command, whatever their encoding or their reader does."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import Any, BinaryIO, TextIO


class _Output(io.BufferedIOBase):
    """Passes bytes on to a stream. If that fails, it records the error and drops the rest."""

    def __init__(self, target: BinaryIO) -> None:
        self._target = target
        self.error: OSError | None = None

    def write(self, content: Any) -> int:
        try:
            self._target.write(content)
            self._target.flush()
        except OSError as error:
            self.error = error
            # This also stops Python from failing on the same stream as it exits.
            with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), self.fileno())
        return len(content)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._target.fileno()

    def isatty(self) -> bool:
        return self._target.isatty()


def write_error(stream: TextIO) -> OSError | None:
    """Why some of what was written to a stream from `tolerant_streams` did not arrive."""
    output = getattr(stream, "buffer", None)
    return output.error if isinstance(output, _Output) else None


@contextmanager
def tolerant_streams() -> Iterator[None]:
    """Make both output streams outlive a closed pipe, and escape what they cannot encode."""
    with ExitStack() as stack:
        for stream, redirect in (sys.stdout, redirect_stdout), (sys.stderr, redirect_stderr):
            if isinstance(stream, io.TextIOWrapper):
                output: Any = _Output(stream.buffer)
                tolerant = io.TextIOWrapper(
                    output,
                    stream.encoding,
                    "backslashreplace",
                    line_buffering=stream.line_buffering or stream is sys.stderr,
                    write_through=stream.write_through,
                )
                stack.enter_context(redirect(tolerant))
                stack.callback(tolerant.flush)
        yield
