from pathlib import Path
from typing import Any

import click

from meetsafe.cli.options import (
    data_dir_option,
    device_option,
    output_option,
    seed_option,
    size_option,
    space_option,
)
from meetsafe.cli.terminal import SharedCommand, printable, say, team


@click.command(cls=SharedCommand)
@click.argument("data")
@output_option("The checkpoint to write, or to resume.", required=True)
@click.option(
    "--arch",
    "architecture",
    type=click.Choice(["resnet50", "resnet18", "vgg13"]),
    default="resnet50",
)
@click.option("--width", default=1.0, help="Scales the channels of every layer.")
@click.option(
    "--regime",
    type=click.Choice(["plain", "al", "rce"], case_sensitive=False),
    default="plain",
    help="Cross-entropy, adversarial learning or reverse cross-entropy.",
)
@click.option("--epochs", default=150)
@click.option("--batch-size", default=256, help="Over all processes.")
@click.option(
    "--optimiser",
    type=click.Choice(["sgd", "adamw"]),
    default="sgd",
    help="adamw does far better on short schedules, above all with rce.",
)
@click.option("--weight-decay", default=1e-4)
@click.option("--lr", "learning_rate", default=0.01, help="Annealed to 0 along a cosine.")
@click.option("--warmup", default=0.0, help="The share of steps over which the rate rises.")
@click.option("--flip/--no-flip", default=True, help="Mirror at random; not for digits or text.")
@click.option("--radius", default=5.0, help="The l2 size of adversarial learning's FGSM.")
@space_option
@click.option(
    "--mixed-precision/--float32", default=True, help="bfloat16, on hardware that has it."
)
@click.option("--test", type=click.Path(exists=True, path_type=Path), help="Images to test on.")
@size_option
@data_dir_option
@device_option
@seed_option
def train(
    data: str,
    output: Path,
    test: Path | None,
    size: tuple[int, int] | None,
    data_dir: Path,
    device: str | None,
    **settings: Any,
) -> None:
    """Train a classifier, for use as any command's MODEL.

    DATA is mnist, fashion-mnist, cifar10, stl10 or tiny-imagenet, or your own labelled folder or
    .npz file. The defaults are the MeetSafe paper's. After a kill, the same command resumes.

    \b
    Example:
      meetsafe train cifar10 -o net.safetensors --arch resnet18 --epochs 10 --optimiser adamw
    """
    from meetsafe.data.published import named_or_own
    from meetsafe.evaluation.metrics import accuracy_on, describe
    from meetsafe.models.names import chosen_device
    from meetsafe.training.examples import Examples
    from meetsafe.training.loop import train_network
    from meetsafe.training.recipe import Recipe

    recipe, (training, testing) = Recipe(**settings), named_or_own(data, test, data_dir)
    train_network(Examples.read(training, size), recipe, output, chosen_device(device), team())
    say(f"Wrote {printable(output)}")
    if testing is not None and team().leads:
        say(f"Test accuracy: {describe(accuracy_on(output, testing, device))}")
