"""The look that all plots share, and their way into the page."""

import io
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator
from matplotlib.transforms import Bbox

from dynorig_perf.report.runs import Run

INK, MUTED, RULE, CAUTION = "#1b2430", "#5d6877", "#e4e8ee", "#9a5b00"
OUTSIDE_SLO, GREY = "#b3261e", "#c3cad4"
COLORS = ("#1f6fd0", "#e0711c", "#16936c", "#b04aa5", "#c9a100", "#31a8c9", "#c8404b", "#6d5bd0")


@dataclass(frozen=True)
class Plot:
    title: str
    svg: str
    caption: str
    legend: list[tuple[str, str]] = field(default_factory=list)
    """Colours and names. The page sets them, where a long name can wrap."""


class ColoredRun(NamedTuple):
    run: Run
    color: str


class Label(NamedTuple):
    text: str
    x: float
    y: float
    color: str


def slo_line(axes: Axes, limit: float, *, vertical: bool, label: str = "SLO", turn: int = 0) -> None:
    """`turn` counts the parallel lines before this one, whose labels its own must clear."""
    (axes.axvline if vertical else axes.axhline)(limit, color=OUTSIDE_SLO, lw=1, ls=(0, (4, 3)), zorder=1)
    place, frame = ((limit, 1), ("data", "axes fraction")) if vertical else ((0, limit), ("axes fraction", "data"))
    look: dict[str, Any] = {"ha": "center" if vertical else "left", "color": OUTSIDE_SLO, "fontsize": 8}
    offset = (3, 3 + 10 * turn) if vertical else (3 + 60 * turn, 3)
    axes.annotate(f"{label} {limit:,.6g}", place, offset, xycoords=frame, textcoords="offset points", **look)


def shorten(name: str, width: int = 30) -> str:
    return name if len(name) <= width else f"{name[: width // 2 - 1]}…{name[-width // 2 :]}"


@contextmanager
def style() -> Iterator[None]:
    """Draw inside this. It sets the user's own matplotlibrc aside, and keeps `$` in a name from starting a formula."""
    with matplotlib.rc_context(), warnings.catch_warnings():
        # The browser sets the text, with its own fonts.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        matplotlib.rcdefaults()
        matplotlib.rc("text", parse_math=False, color=INK)
        matplotlib.rc("svg", fonttype="none", hashsalt="dynorig")
        matplotlib.rc("font", size=9)
        matplotlib.rc("axes", edgecolor=GREY, labelcolor=MUTED, grid=True, axisbelow=True)
        matplotlib.rc("axes.spines", top=False, right=False)
        matplotlib.rc("grid", color=RULE)
        matplotlib.rc("xtick", color=RULE, labelcolor=MUTED)
        matplotlib.rc("ytick", color=RULE, labelcolor=MUTED)
        yield


def plain_ticks(axis: Axis, *, log_span: float | None = None, most: int = 5) -> None:
    """`log_span` is the ratio of the axis' ends, if it is logarithmic. A linear one has `most` intervals."""
    if log_span is None:
        axis.set_major_locator(MaxNLocator(most, steps=[1, 2, 2.5, 5, 10]))
    else:
        axis.set_major_locator(LogLocator(subs=(1, 3) if log_span < 300 else (1,), numticks=12))
        axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))


def svg(figure: Figure, mark: str, labelled: tuple[Axes, Sequence[Label]] | None = None) -> str:
    """The figure as an element. The mark is drawn into it, so that it stays in a cropped screenshot."""
    if mark:
        # A phone shows only the left of a wide figure.
        x, side = (0.005, "left") if figure.get_figwidth() > 8 else (0.995, "right")
        figure.suptitle(mark.upper(), x=x, ha=side, color=CAUTION, fontsize=8, fontweight="bold")
    if labelled:
        _label_points(*labelled)
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    document = text.getvalue()
    opening = re.search(r'<svg [^>]*(viewBox="[^"]*")[^>]*>', document)
    assert opening
    # Groups have the same ids in every figure, and nothing refers to them.
    return f'<svg {opening[1]} role="img">' + re.sub(r'<g id="[^"]*"', "<g", document[opening.end() :])


def _label_points(axes: Axes, labels: Sequence[Label]) -> None:
    """Sets each label at a free corner of its point, and leaves out one that has none. The layout must be final."""
    figure = axes.get_figure(root=True)
    assert figure
    figure.draw_without_rendering()
    point = figure.dpi / 72
    taken = [text.get_window_extent() for text in axes.texts]
    places = [axes.transData.transform((label.x, label.y)) for label in labels]
    taken += [Bbox.from_bounds(x, y, 0, 0).padded(3 * point) for x, y in places]
    for label, (x, y) in zip(labels, places, strict=True):
        width, height = 5.6 * len(label.text), 9  # In points, with room for the browser's font.
        for left, bottom in ((6, 4), (-6 - width, -4 - height), (6, -4 - height), (-6 - width, 4)):
            box = Bbox.from_bounds(x + left * point, y + bottom * point, width * point, height * point)
            if box.x0 >= axes.bbox.x0 and box.y0 >= axes.bbox.y0 and not box.count_overlaps(taken):
                look: dict[str, Any] = {"color": label.color, "fontsize": 8, "va": "bottom", "in_layout": False}
                axes.annotate(label.text, (label.x, label.y), (left, bottom), textcoords="offset points", **look)
                taken.append(box)
                break
