"""Progress, warnings and errors on standard error, leaving standard output to results."""

import gc
import os
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import click

from meetsafe.cli.startup import quick_imports
from meetsafe.cli.streams import tolerant_streams, write_error
from meetsafe.support.escaping import printable as printable
from meetsafe.support.feedback import Advance, MeetSafeWarning, no_display, progress_display
from meetsafe.support.ownership import running_command

if TYPE_CHECKING:
    from meetsafe.team import Team

ERROR_STATUS = 2


def results() -> TextIO:
    """The real standard output."""
    stream: TextIO = click.get_current_context().meta["results"]
    return stream


def results_lost() -> bool:
    """Whether writing to standard output has failed, as it does once `head` has had enough."""
    return write_error(results()) is not None


def say(text: str) -> None:
    click.echo(text, file=results())


def _show_warning(
    message: Warning | str, category: type[Warning], *where: Any, **more: Any
) -> None:
    kind = "Note" if issubclass(category, MeetSafeWarning) else category.__name__
    print(f"{kind}: {printable(message)}", file=sys.stderr)


@contextmanager
def _bar(description: str, total: int | None) -> Iterator[Advance]:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    # A log file gets one line a stage in place of the bar.
    transient = console.is_terminal
    with Progress(*columns, console=console, transient=transient, redirect_stdout=False) as bars:
        task = bars.add_task(description, total=total)

        def advance(amount: int) -> None:
            # Each process assumes that the others did as much as it did, which can overshoot.
            done = bars.tasks[0].completed + amount
            bars.update(task, completed=min(done, total or done))

        yield advance


class Commands(click.Group):
    """Makes every failure exit with status 2, since 1 means that something was flagged."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        settings = {"help_option_names": ["-h", "--help"], "show_default": True}
        super().__init__(*args, context_settings=settings | {"max_content_width": 100}, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().__call__(*args, **kwargs)
        finally:
            gc.freeze()  # The process is ending, and collecting PyTorch's objects would delay it.

    def main(self, *args: Any, **kwargs: Any) -> Any:
        with tolerant_streams():
            try:
                return super().main(*args, **kwargs)
            finally:
                print(end="", flush=True)
                if error := write_error(sys.stdout):
                    if not isinstance(error, BrokenPipeError):
                        click.echo(f"Error: cannot write the results: {error}", err=True)
                    sys.exit(ERROR_STATUS)

    def invoke(self, ctx: click.Context) -> Any:
        ctx.meta["results"] = sys.stdout
        display = progress_display.set(_bar)
        try:
            with warnings.catch_warnings(), running_command():
                warnings.simplefilter("always", MeetSafeWarning)
                # Such an image is refused, with a message of our own.
                warnings.filterwarnings("ignore", message="Image size .* exceeds limit")
                warnings.showwarning = _show_warning
                return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit):
            raise
        except (ValueError, OSError) as error:
            click.echo(f"Error: {printable(error)}", err=True)
        except KeyboardInterrupt:
            click.echo("Interrupted.", err=True)
        except Exception:
            traceback.print_exc()
        finally:
            progress_display.reset(display)
        raise click.exceptions.Exit(ERROR_STATUS)


class Command(click.Command):
    """Sends what a user's model prints to standard error, where it cannot corrupt results."""

    def invoke(self, ctx: click.Context) -> Any:
        with redirect_stdout(sys.stderr):
            return super().invoke(ctx)


class SharedCommand(Command):
    """Runs on every process that `torchrun` started. Only the first one prints."""

    def invoke(self, ctx: click.Context) -> Any:
        with quick_imports():
            from meetsafe.team import launched

        ctx.meta["team"] = ctx.with_resource(launched())
        if not team().is_main:
            ctx.meta["results"] = ctx.with_resource(Path(os.devnull).open("w"))  # noqa: SIM115
            progress_display.set(no_display)
            warnings.simplefilter("ignore")
        return super().invoke(ctx)


def team() -> "Team":
    found: Team = click.get_current_context().meta["team"]
    return found
