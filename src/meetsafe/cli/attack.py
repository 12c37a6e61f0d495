from pathlib import Path
from typing import Any

import click

import meetsafe
from meetsafe.cli.options import (
    EPS_HELP,
    MODEL_HELP,
    given,
    model_options,
    norm_choice,
    seed_option,
    set_option,
    writable,
)
from meetsafe.cli.terminal import ERROR_STATUS, Command, printable, say

NAMES = "fgsm, pgd, apgd, deepfool, ddn, cw, perc-al, shadow, square or adaptive."


@click.command(cls=Command, epilog=MODEL_HELP)
@click.argument("model")
@click.argument("images", type=click.Path(exists=True, path_type=Path))
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(file_okay=False, path_type=Path),
    callback=writable,
    help="A new or empty folder.",
)
@click.option("--attack", "method", default="pgd", help=NAMES)
@click.option("--norm", type=norm_choice, help="[default: the attack's usual one]")
@click.option("--eps", help=f"{EPS_HELP} Least-norm attacks need none.")
@click.option("--steps", type=int, help="[default: the attack's own]")
@click.option("--target", help="The class to reach, by index or name.")
@click.option("--guard", type=Path, help="Attack this guard of MODEL's, and not MODEL alone.")
@click.option("--format", "form", type=click.Choice(["png", "jpeg"]), default="png")
@click.option("--exact", is_flag=True, help="Search on the model itself, not on a faster copy.")
@set_option("attack", "confidence=5")
@model_options
@seed_option
def attack(
    model: str,
    images: Path,
    output: Path,
    method: str,
    guard: Path | None,
    form: str,
    settings: dict[str, Any],
    **options: Any,
) -> None:
    """Write attacked copies of IMAGES under their own names.

    IMAGES is a folder or an .npz file. Labels come from class folders, labels.csv or the archive;
    without them, the model's predictions stand in. Success is measured on the saved files, and
    manifest.json gives it for each.

    \b
    Example:
      meetsafe attack timm:resnet18.a1_in1k photos/ -o attacked/ --attack pgd --eps 4/255
    """
    from meetsafe.api import campaign
    from meetsafe.evaluation.attack_folder import write_attacked

    victim: Any = model
    if guard is not None:
        loading = {name: options.pop(name) for name in ("weights", "device", "batch_size")}
        victim = meetsafe.load(guard, model, **loading)
    planned = campaign(victim, images, None, method, **given(options) | settings)
    entries = write_attacked(planned, method, output, form)["images"]
    written = [entry for entry in entries if "error" not in entry]
    for entry in entries:
        if "error" in entry:
            click.echo(printable(f"Error: {entry['source']}: {entry['error']}"), err=True)
    goal = "fool the model" + (" and pass the guard" if guard else "")
    successes = sum(entry["success"] for entry in written)
    say(f"{method}, {planned.budget}: {successes:,} of {len(written):,} saved images {goal}.")
    say(f"Wrote {printable(output)}")
    if len(written) < len(entries):
        raise click.exceptions.Exit(ERROR_STATUS)
