from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from meetsafe.cli.options import (
    data_dir_option,
    depth_option,
    device_option,
    normalising_options,
    output_option,
    seed_option,
    size_option,
    space_option,
)
from meetsafe.cli.terminal import SharedCommand, printable, say, team
from meetsafe.support import choices

LOADING = ("weights", "mean", "std", "size", "depth", "device")


@click.command(cls=SharedCommand, epilog=f"Published data sets: {', '.join(choices.DATA_SETS)}.")
@click.argument("data")
@output_option("The checkpoint to write, or to resume.", required=True)
@click.option(
    "--arch",
    "architecture",
    type=click.Choice(choices.ARCHITECTURES),
    default="resnet50",
)
@click.option("--width", default=1.0, help="Scales the channels of every layer.")
@click.option("--from", "base", metavar="MODEL", help="Fine-tune this model, not a new one.")
@click.option("--weights", type=Path, metavar="FILE", help="Weights to load into that model.")
@normalising_options
@click.option("--bayesian", metavar="LAYERS", help="Make Bayesian: last, all, or NAME,NAME.")
@click.option("--posterior", type=click.Choice(choices.POSTERIORS), default="mean-field")
@click.option("--prior", type=click.Choice(choices.PRIORS), default="gaussian")
@click.option("--deviation-speed", default=1.0, help="Scales deviations' learning rate.")
@click.option(
    "--regime",
    type=click.Choice(choices.REGIMES, case_sensitive=False),
    default="plain",
    help="Cross-entropy, adversarial learning or reverse cross-entropy.",
)
@click.option("--epochs", default=150)
@click.option("--batch-size", default=256, help="Over all processes.")
@click.option(
    "--optimiser",
    type=click.Choice(choices.OPTIMISERS),
    default="sgd",
    help="adamw does far better on short schedules, above all with rce.",
)
@click.option("--weight-decay", default=1e-4)
@click.option("--lr", "learning_rate", default=0.01, help="Annealed to 0 along a cosine.")
@click.option("--warmup", default=0.0, help="The share of steps over which the rate rises.")
@click.option("--flip/--no-flip", default=True, help="Mirror at random; not for digits or text.")
@click.option("--crop/--no-crop", default=True, help="Shift at random by up to 4 pixels.")
@click.option("--radius", default=5.0, help="The l2 size of adversarial learning's FGSM.")
@space_option
@click.option(
    "--mixed-precision/--float32", default=True, help="bfloat16, on hardware that has it."
)
@click.option("--test", type=click.Path(exists=True, path_type=Path), help="Images to test on.")
@size_option
@depth_option
@data_dir_option
@device_option
@seed_option
def train(
    data: str,
    output: Path,
    base: str | None,
    test: Path | None,
    data_dir: Path,
    **settings: Any,
) -> None:
    """Train a classifier, for use as any command's MODEL.

    DATA is your own labelled folder or archive, or one of the published data sets listed below.
    After an interruption, the same command resumes.

    The defaults shown are the MeetSafe paper's. With --bayesian they are 30 epochs of AdamW at
    0.001 in batches of 64 with no decay, and with --from 2 such epochs at 0.0001.

    \b
    Examples:
      meetsafe train cifar10 -o net.safetensors --arch resnet18 --epochs 10 --optimiser adamw
      meetsafe train cifar10 -o bayes.safetensors --from net.safetensors --bayesian all
    """
    from meetsafe.auditing.metrics import accuracy_on
    from meetsafe.data.published import named_or_own
    from meetsafe.models.checkpoints import KIND
    from meetsafe.models.classifier import wrap
    from meetsafe.models.names import chosen_device, resolve_model
    from meetsafe.ops.rates import describe
    from meetsafe.support.storage import check_replaceable
    from meetsafe.training.examples import Examples
    from meetsafe.training.loop import train_network
    from meetsafe.training.recipe import Recipe

    check_replaceable(output, KIND)
    source = click.get_current_context().get_parameter_source
    settings = {k: v for k, v in settings.items() if source(k) is not ParameterSource.DEFAULT}
    loading = {name: settings.pop(name) for name in LOADING if name in settings}
    _refuse_unused(base, settings.keys() | loading.keys())
    recipe = Recipe.usual(fine_tuning=base is not None, **settings)
    (training, testing), device = named_or_own(data, test, data_dir), loading.get("device")
    if base is None:
        classifier, examples = (
            None,
            Examples.read(training, loading.get("size"), loading.get("depth")),
        )
    else:
        classifier = wrap(base, training.source, **loading)[0]
        if base.lower().endswith(".onnx"):
            raise ValueError("an ONNX model cannot be fine-tuned; give the model it was made from")
        examples = Examples.shaped(training, classifier.geometry, classifier.classes)
    train_network(examples, recipe, output, chosen_device(device), team(), classifier)
    own_code = classifier and not (classifier.model.blueprint or classifier.model.hub_name)
    say(f"Wrote {printable(output)}")
    if own_code:
        say(f"Use it as {printable(str(base))} --weights {printable(output)}")
    if testing is not None and team().is_main:
        name, weights = (base, output) if base and own_code else (output, None)
        model = resolve_model(name, weights, device)
        say(f"Test accuracy: {describe(accuracy_on(model, testing))}")


def _refuse_unused(base: str | None, given: set[str]) -> None:
    if base is None and given & {"weights", "mean", "std"}:
        raise ValueError("--weights, --mean and --std go with --from")
    if base is not None and given & {"architecture", "width"}:
        raise ValueError("--from keeps its model's architecture; leave out --arch and --width")
    if "bayesian" not in given and given & {"posterior", "prior"}:
        raise ValueError("--posterior and --prior go with --bayesian last, or --bayesian all")
