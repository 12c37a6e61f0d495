"""The paper's density figures, from our models."""

import numpy as np

from meetsafe.auditing.report.charts import GREEN, GREY, RED, new_axes
from meetsafe.auditing.runs import Cell
from meetsafe.papers.avila.cells import PICTURED_CLASS, PICTURED_EPS
from meetsafe.papers.avila.scales import DETERMINISTIC
from meetsafe.papers.report import chart

# The models that each of the paper's figures shows.
SHOWN = {
    2: [DETERMINISTIC, "BLLMNF", "FullMNF"],
    3: ["BLLRe", "FullRe"],
    4: ["BLLMNF Cau", "FullMNF Cau"],
}
FIGURES = {variant: number for number, variants in SHOWN.items() for variant in variants}
COLOURS = {"Reference": GREY, "Clean": GREEN, "Adversarial": RED}


def density_figure(variant: str, coordinates: Cell) -> tuple[str, bytes]:
    """Return the figure's caption and its SVG."""
    from scipy.stats import gaussian_kde

    axes = new_axes(5.6, 3.0)
    reach = max(float(values.abs().quantile(0.99)) for values in coordinates.values())
    grid = np.linspace(-1.2 * reach, 1.2 * reach, 200)
    for name, colour in COLOURS.items():
        if name in coordinates:
            density = gaussian_kde(coordinates[name].double().numpy())(grid)
            axes.plot(grid, density, color=colour, label=name)
            axes.fill_between(grid, density, color=colour, alpha=0.12, linewidth=0)
    axes.set_ylim(0, None)
    caption = (
        f"Figure {FIGURES[variant]}: {variant}, class {PICTURED_CLASS}, and PGD at {PICTURED_EPS} "
        f"aimed at it{'' if 'Adversarial' in coordinates else ', which never succeeded'}."
    )
    return caption, chart(axes, "Principal coordinates of the logits", "Density")
