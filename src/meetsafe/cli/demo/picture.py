"""Clean and attacked images with their verdicts."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure
from torch import Tensor

from meetsafe.guard.core import Guard
from meetsafe.models.assets import CLASS_NAMES

FLAGGED, PASSED = "#b3261e", "#1b6b3a"


def save_picture(guard: Guard, rows: Mapping[str, Tensor], path: Path) -> None:
    columns = len(next(iter(rows.values())))
    figure = Figure((1.3 * columns + 0.4, 1.65 * len(rows)), layout="constrained")
    for axes, (title, images) in zip(
        figure.subplots(len(rows), columns), rows.items(), strict=True
    ):
        verdict = guard(images)
        axes[0].set_ylabel(title, fontweight="bold")
        for axis, image, label, fired in zip(
            axes, images, verdict.label, verdict.fired, strict=True
        ):
            axis.imshow(image[0], cmap="gray", vmin=0, vmax=1)
            axis.set(xticks=[], yticks=[])
            axis.set_title(CLASS_NAMES[label], fontsize=9)
            text = f"flagged: {fired}" if fired else "passed"
            axis.set_xlabel(text, color=FLAGGED if fired else PASSED, fontsize=8)
    figure.savefig(path, dpi=110, metadata={"Software": "MeetSafe"})
