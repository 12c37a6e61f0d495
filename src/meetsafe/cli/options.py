"""Options that several commands share."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click

from meetsafe.support.choices import NORMS, SPACES

Decorator = Callable[[Any], Any]

MODEL_HELP = """\b
MODEL is one of:
  timm:NAME, hf:NAME, torchvision:NAME   a hub's model, with its own preprocessing
  file.py:function                       your function, which returns an nn.Module
  folder/                                what Hugging Face's save_pretrained wrote
  file.onnx                              an ONNX classifier
  file.pt2, file.pt                      a torch.export archive, or TorchScript
  file.safetensors                       a checkpoint from `meetsafe train` or `harden`"""


def _together(*decorators: Decorator) -> Decorator:
    def apply(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def _numbers(ctx: click.Context, param: click.Parameter, text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(n) for n in text.strip("[]()").split(",")]
    except ValueError:
        raise click.BadParameter(
            "write one number, or one per channel: 0.485,0.456,0.406"
        ) from None


def parse_size(
    ctx: click.Context, param: click.Parameter, text: str | None
) -> tuple[int, int] | None:
    if text is None:
        return None
    height, _, width = text.lower().partition("x")
    try:
        return int(height), int(width or height)
    except ValueError:
        raise click.BadParameter("write 224, or height and width as 224x320") from None


def _settings(ctx: click.Context, param: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    settings = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not equals:
            raise click.BadParameter(f"write NAME=VALUE, not {pair!r}")
        settings[name.replace("-", "_")] = text
    return settings


class RegistryOption(click.Option):
    """Lists a registry's names when help is shown, by which time plugins have added theirs."""

    def __init__(self, *args: Any, registry: Iterable[str], **settings: Any) -> None:
        super().__init__(*args, metavar="NAME", **settings)
        self._registry = registry

    def get_help_record(self, ctx: click.Context) -> tuple[str, str] | None:
        self.help = f"One of {', '.join(self._registry)}."
        return super().get_help_record(ctx)


def given(options: dict[str, Any]) -> dict[str, Any]:
    """Return the options that the user set. `backbone` is present only if it was set."""
    return {n: value for n, value in options.items() if value not in (None, ()) or n == "backbone"}


def popped_loading(options: dict[str, Any]) -> dict[str, Any]:
    """Remove the options that load a guard, and return them with `exact`, for `meetsafe.load`."""
    loading = {name: options.pop(name) for name in LOADING if name in options}
    return loading | {"exact": options["exact"]}


def backbone_option(text: str) -> Decorator:
    """The --backbone option. A command gets it only if it was given, since None means none."""

    def keep(ctx: click.Context, param: click.Parameter, name: str | None) -> None:
        if name is not None:
            ctx.params["backbone"] = None if name.lower() == "none" else name

    return click.option("--backbone", metavar="NAME", callback=keep, expose_value=False, help=text)


def output_option(text: str, *, folder: bool = False, **settings: Any) -> Decorator:
    """The -o option, which refuses a place that cannot be written before any work is done."""

    def writable(ctx: click.Context, param: click.Parameter, path: Path | None) -> Path | None:
        from meetsafe.support.storage import check_writable

        if path is not None:
            check_writable(path if folder else path.parent)
        return path

    kind = click.Path(file_okay=not folder, dir_okay=folder, path_type=Path)
    return click.option("-o", "--output", type=kind, callback=writable, help=text, **settings)


def set_option(whose: str, example: str) -> Decorator:
    text = f"An option of the {whose}, such as {example}. May be repeated."
    return click.option(
        "--set", "settings", multiple=True, metavar="NAME=VALUE", callback=_settings, help=text
    )


device_option = click.option(
    "--device", help="cpu, cuda, cuda:N or mps.  [default: a GPU if there is one]"
)
size_option = click.option(
    "--size", callback=parse_size, help="The model's input: 224 or HxW.  [default: the images']"
)
depth_option = click.option(
    "--depth", type=int, help="The bits that deep images use, such as 12.  [default: the images']"
)
space_option = click.option(
    "--space",
    type=click.Choice(SPACES),
    default="auto",
    help="Where the l2 radius is measured; auto is normalised for colour.",
)
data_dir_option = click.option(
    "--data-dir",
    type=click.Path(file_okay=False, path_type=Path),
    default="data",
    help="Data sets, as published or as NAME-train.npz and NAME-test.npz. Downloads go here.",
)
loading_options = _together(
    click.option("--weights", type=Path, metavar="FILE", help="Weights to load into the model."),
    device_option,
    click.option("--batch-size", type=int, help="Images in a batch.  [default: by size]"),
)
normalising_options = _together(
    click.option("--mean", callback=_numbers, help="For a model that takes normalised input."),
    click.option("--std", callback=_numbers, help="With --mean: 0.229,0.224,0.225, or one number."),
)
model_options = _together(normalising_options, size_option, depth_option, loading_options)
new_sentinel_options = _together(
    click.option(
        "--sentinel",
        metavar="MODEL",
        multiple=True,
        help="A robust second model, from `harden`. May be repeated.",
    ),
    click.option("--sentinel-weights", type=Path, metavar="FILE", help="As --weights, for it."),
    click.option("--sentinel-mean", callback=_numbers, help="As --mean, for the sentinel."),
    click.option("--sentinel-std", callback=_numbers, help="As --std, for the sentinel."),
    click.option("--sentinel-size", callback=parse_size, help="[default: its own, or the model's]"),
)
sentinel_options = _together(
    click.option(
        "--sentinel",
        metavar="MODEL",
        multiple=True,
        help="The guard's sentinel, if given as code. Repeat it for several, in order.",
    ),
    click.option(
        "--sentinel-weights",
        type=Path,
        metavar="FILE",
        multiple=True,
        help="Weights to load into each sentinel, in the same order.",
    ),
    backbone_option("A local copy of the guard's backbone."),
)
guard_options = _together(
    click.option("--model", help="The guard's model, if it is code, .pt2 or TorchScript."),
    loading_options,
    sentinel_options,
)
LOADING = ("model", "weights", "device", "batch_size", "sentinel", "sentinel_weights", "backbone")
exact_option = click.option(
    "--exact", is_flag=True, help="Run the model itself, not a faster copy."
)
norm_choice = click.Choice(list(NORMS), case_sensitive=False)
EPS_HELP = "The budget in [0, 1] pixel units, such as 8/255 or 0.5."
seed_option = click.option(
    "--seed", type=click.IntRange(0), default=0, help="The seed of all random numbers."
)
