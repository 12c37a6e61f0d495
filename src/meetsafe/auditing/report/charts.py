"""What the reports share: chart style, and pages that load nothing from elsewhere."""

import base64
import io
from typing import Any

import jinja2
import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

GREY, BLUE, RED, GREEN = "#6b7280", "#2563a8", "#c2410c", "#1b6b3a"


def new_axes(width: float, height: float) -> Axes:
    axes = Figure((width, height), layout="constrained").subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.2)
    return axes


def svg(axes: Axes) -> bytes:
    drawing = io.BytesIO()
    with mpl.rc_context({"svg.hashsalt": "meetsafe"}):
        axes.figure.figure.savefig(drawing, format="svg", metadata={"Date": None})
    return drawing.getvalue()


def data_url(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def rendered(template: str, **values: Any) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("meetsafe.auditing.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    return templates.get_template(template).render(values)
