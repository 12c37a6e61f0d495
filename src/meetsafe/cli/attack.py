from pathlib import Path
from typing import Any

import click

import meetsafe
from meetsafe.attacks.registry import ATTACKS
from meetsafe.cli.classes import harmless_option
from meetsafe.cli.options import (
    EPS_HELP,
    MODEL_HELP,
    RegistryOption,
    exact_option,
    given,
    model_options,
    norm_choice,
    output_option,
    popped_loading,
    seed_option,
    sentinel_options,
    set_option,
)
from meetsafe.cli.settings import typed_settings
from meetsafe.cli.terminal import ERROR_STATUS, Command, printable, say
from meetsafe.support.choices import IMAGE_FORMATS


@click.command(cls=Command, epilog=MODEL_HELP)
@click.argument("model")
@click.argument("images", type=click.Path(exists=True, path_type=Path))
@output_option("A new or empty folder, or that of an interrupted run.", folder=True, required=True)
@click.option("--attack", "method", cls=RegistryOption, registry=ATTACKS, default="pgd")
@click.option("--norm", type=norm_choice, help="[default: the attack's usual one]")
@click.option("--eps", help=f"{EPS_HELP} Attacks such as ddn and patch need none.")
@click.option("--steps", type=int, help="[default: the attack's own]")
@click.option("--target", help="The class to reach, by index or name.")
@harmless_option
@click.option("--channel", help="Send the results through jpeg:75, resize:1 or size:320, say.")
@click.option("--model", "guarded", help="If MODEL is a guard file: the guard's model.")
@click.option("--format", "form", type=click.Choice(list(IMAGE_FORMATS)), default="png")
@click.option("--key-known", is_flag=True, help="Let the attack know the guard's random draws.")
@set_option("attack", "confidence=5")
@exact_option
@model_options
@sentinel_options
@seed_option
def attack(
    model: str,
    images: Path,
    output: Path,
    method: str,
    guarded: str | None,
    form: str,
    settings: dict[str, Any],
    **options: Any,
) -> None:
    """Write attacked copies of IMAGES under their own names.

    IMAGES is a folder or an archive. Labels come from class folders, labels.csv or the archive;
    without them, the model's predictions stand in. Success is measured on the saved files, and
    manifest.json gives it for each. With a guard file as MODEL, the attacker knows the guard.

    \b
    Example:
      meetsafe attack timm:resnet18.a1_in1k photos/ -o attacked/ --attack pgd --eps 4/255
    """
    from meetsafe.api.attacking import campaign
    from meetsafe.attacks.folder import described, prepare_folder, write_attacked
    from meetsafe.guard.file import KIND
    from meetsafe.support.storage import kind_of

    settings = typed_settings(ATTACKS, method, settings)
    prepare_folder(output, images)
    victim: Any = model
    if is_guard := kind_of(model) == KIND or guarded is not None:
        victim = meetsafe.load(model, guarded, **popped_loading(options))
    elif options["sentinel"] or options["sentinel_weights"] or "backbone" in options:
        raise ValueError("--sentinel and --backbone go with a guard file as MODEL")
    planned = campaign(victim, images, None, method, **given(options) | settings)
    entries = write_attacked(planned, method, output, form)
    written = [entry for entry in entries if "error" not in entry]
    for entry in entries:
        if "error" in entry:
            click.echo(printable(f"Error: {entry['source']}: {entry['error']}"), err=True)
    goal = "get a harmless label" if planned.goal.allowed else "fool the model"
    goal += " and pass the guard" if is_guard else ""
    attacked = [entry for entry in written if entry["true_label"] not in planned.goal.allowed]
    successes = sum(entry["success"] for entry in attacked)
    about = described(planned)
    budget = about["budget"] + (f", through {about['channel']}" if about["channel"] else "")
    say(f"{method}, {budget}: {successes:,} of {len(attacked):,} saved images {goal}.")
    if spared := len(written) - len(attacked):
        say(f"Not attacked, since their true label is harmless: {spared:,}.")
    say(f"Wrote {printable(output)}")
    if len(written) < len(entries):
        raise click.exceptions.Exit(ERROR_STATUS)
