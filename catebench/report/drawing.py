"""Figure style and export, and the plots that several sections share."""

import io
import logging
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import matplotlib.backends.backend_pdf  # otherwise imported during the first export, after a worker's idle time
import matplotlib.style
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager
from matplotlib.text import Text
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator
from PIL import Image

from catebench.report.blocks import CONTROL_CHARACTERS, Chart, RenderedChart, format_number

MAX_ROWS = 36  # per figure, so that it fits on a page
_MAX_ANNOTATED_CELLS, _MAX_TICKS = 320, 6
_LINEAR_THRESHOLD = 2
WIDTH, _PAGE_HEIGHT = 6.5, 7.5  # inches: the text area of a one-column paper
CHARACTER_WIDTH, LINE_HEIGHT = 0.06, 0.16  # inches, overestimated
BLACK, GRAY, LIGHT_GRAY = "#1a1a1a", "#8c8c8c", "#e6e6e6"
MARKERS = "osD^vPX*"
# Paul Tol's muted colors. Okabe and Ito's palette is reserved for metrics.
CONTROL, TREATED = "#332288", "#CC6677"
SERIES = ("#332288", "#44AA99", "#999933", "#AA4499", "#88CCEE", "#882255", "#117733", "#CC6677")

# Fallback order for each glyph. The first two ship with matplotlib, and STIX is faster to embed.
_FONTS = ("STIXGeneral", "DejaVu Sans", "Arial Unicode MS", "Microsoft YaHei", "Malgun Gothic", "WenQuanYi Micro Hei")
_STYLE: dict[str, Any] = {
    "figure.dpi": 220,
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.titleweight": "bold",
    "axes.titley": 1.0,
    "figure.labelsize": 9,
    "xtick.labelsize": 8.5,
    "ytick.labelsize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "axes.axisbelow": True,
    "axes.formatter.limits": (-4, 6),
    "axes.formatter.useoffset": False,
    "xtick.major.width": 0.6,
    "ytick.major.width": 0.6,
    "grid.color": LIGHT_GRAY,
    "lines.linewidth": 1.4,
    "lines.markersize": 4,
    "legend.frameon": False,
    "legend.columnspacing": 1.5,
    "text.parse_math": False,  # a user's $x_1$ is a name
    "text.hinting": "no_hinting",  # so that the PNG's layout fits the PDF too
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
}


@contextmanager
def use_report_style() -> Iterator[None]:
    """Apply the report's matplotlib style, and restore the user's settings on exit."""
    fonts = {"font.family": [font for font in _FONTS if font in fontManager.get_font_names()]}
    with matplotlib.style.context(["default", _STYLE | fonts]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        warnings.filterwarnings("ignore", "Matplotlib currently does not support .* natively")
        logger = logging.getLogger("matplotlib.font_manager")
        logger.addFilter(_filter_font_weight_message)
        try:
            yield
        finally:
            logger.removeFilter(_filter_font_weight_message)


def _filter_font_weight_message(record: logging.LogRecord) -> bool:
    """Filter out the log message for a fallback font without a bold face."""
    return "font weight" not in record.getMessage()


def scale_font_size(points: float) -> float:
    """Convert a font size in the report's style to the current rcParams."""
    return points * matplotlib.rcParams["font.size"] / _STYLE["font.size"]


def adapt_to_current_style(figure: Figure) -> Figure:
    """Enlarge ``figure`` for a font larger than the report's, and keep a name with dollar signs as plain text."""
    figure.set_size_inches(figure.get_size_inches() * max(scale_font_size(1), 1))
    for text in figure.findobj(Text):
        if "$" in text.get_text() and "\\mathdefault" not in text.get_text():
            text.set_parse_math(False)
    return figure


def create_figure(height: float, width: float = WIDTH) -> Figure:
    """Create an empty figure that is not registered with pyplot."""
    return Figure((width, height), layout="constrained")


@use_report_style()  # a worker process does not inherit the caller's
def render_chart(chart: Chart) -> RenderedChart:
    """Lay out the figure once, and render it as PNG and PDF. The output is deterministic."""
    figure = chart.figure
    canvas: Any = FigureCanvasAgg(figure)
    engine: Any = figure.get_layout_engine()
    engine.execute(figure)
    figure.set_layout_engine(None)
    canvas.draw()
    png, pdf = io.BytesIO(), io.BytesIO()
    image = _quantize_colors(Image.fromarray(np.asarray(canvas.buffer_rgba())))
    image.save(png, "png", dpi=(figure.dpi, figure.dpi))
    figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    return RenderedChart(chart.name, chart.title, chart.caption, png.getvalue(), pdf.getvalue(), image.size)


def _quantize_colors(image: Image.Image) -> Any:
    """Quantize ``image`` to 256 colors, a third of the size, and reset the background to pure white."""
    reduced: Any = image.convert("RGB").quantize(method=Image.Quantize.FASTOCTREE)
    palette, background = reduced.getpalette(), 3 * reduced.getpixel((0, 0))
    palette[background : background + 3] = 255, 255, 255
    reduced.putpalette(palette)
    return reduced


def wrap_label(name: str, width: int = 46, max_lines: int = 3) -> str:
    """Wrap ``name`` at ``width`` characters, after punctuation. Elide the middle if it exceeds ``max_lines``."""
    lines = [""]
    for piece in re.findall(rf"\(?[^ ,/(]{{1,{width - 2}}}[ ,/]?|.", re.sub(CONTROL_CHARACTERS, " ", name)):
        if len(lines[-1] + piece) > width:
            lines.append("")
        lines[-1] += piece
    if len(lines) > max_lines:
        remainder = "".join(lines[max_lines - 1 :])
        lines[max_lines - 1 :] = [
            remainder if len(remainder) <= width else f"{remainder[: width // 3]}…{remainder[width // 3 + 1 - width :]}"
        ]
    return "\n".join(line.rstrip() for line in lines)


def measure_labels(labels: list[str]) -> tuple[int, int]:
    """Return the maximum line length and line count of wrapped ``labels``."""
    split = [label.split("\n") for label in labels]
    return max(len(line) for lines in split for line in lines), max(map(len, split))


def add_legend(figure: Figure, handles: Mapping[str, Any]) -> None:
    """Add a legend above the panels, and increase the height of ``figure`` to fit it."""
    labels = [wrap_label(label, int((figure.get_figwidth() - 1) / CHARACTER_WIDTH)) for label in handles]
    for rows in range(1, len(labels) + 1):
        columns = np.array_split(np.array(labels, dtype=object), -(-len(labels) // rows))
        if sum(0.55 + measure_labels(list(column))[0] * CHARACTER_WIDTH for column in columns) < figure.get_figwidth():
            break
    figure.legend(list(handles.values()), labels, loc="outside upper center", ncols=len(columns))
    figure.set_figheight(figure.get_figheight() + 0.1 + rows * (0.05 + LINE_HEIGHT * measure_labels(labels)[1]))


def add_panels(figure: Figure, count: int, columns: int, **shared: Any) -> list[Axes]:
    """Add ``count`` axes to ``figure``, in rows of ``columns``."""
    grid = figure.add_gridspec(-(-count // columns), columns)
    first_axes = figure.add_subplot(grid[0])
    shared_axes = {key: first_axes for key, is_shared in shared.items() if is_shared}
    return [first_axes, *(figure.add_subplot(grid[index], **shared_axes) for index in range(1, count))]


def _set_plain_ticks(axis: Axis) -> None:
    """Format the ticks of a logarithmic ``axis`` as plain numbers."""
    axis.set_major_formatter(FuncFormatter(lambda value, _: format_number(value, "g")))
    axis.set_minor_locator(NullLocator())


def set_log_ticks(axis: Axis, low: float, high: float) -> None:
    """Set a few round ticks on a logarithmic ``axis`` from ``low`` to ``high``."""
    axis.set_major_locator(LogLocator(subs=(1, 3) if high / low < 100 else (1,), numticks=5))
    _set_plain_ticks(axis)


def count_fitting_rows(names: Iterable[str]) -> int:
    """Return how many of the leading ``names`` fit as rows of a one-page figure."""
    labels = [wrap_label(name) for name in list(names)[:MAX_ROWS]]
    return max(
        (count for count in range(1, len(labels) + 1) if count * _compute_row_height(labels[:count]) <= _PAGE_HEIGHT),
        default=0,
    )


def _compute_row_height(labels: list[str]) -> float:
    return 0.04 + LINE_HEIGHT * measure_labels(labels)[1]


def create_row_figure(names: Iterable[str], widths: Sequence[float] = (1,)) -> tuple[Figure, list[Axes]]:
    """Create side-by-side panels that share a row for each name, the first at the top."""
    labels = [wrap_label(name) for name in names]
    figure = create_figure(0.8 + len(labels) * _compute_row_height(labels))
    all_axes = list(figure.subplots(1, len(widths), width_ratios=widths, squeeze=False)[0])
    for axes in all_axes:
        axes.set(ylim=(len(labels) - 0.5, -0.5), yticks=[])
        axes.spines["left"].set_visible(False)
        axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10]))
        transform = axes.get_yaxis_transform()
        axes.hlines(range(len(labels)), 0, 1, transform=transform, color=LIGHT_GRAY, linewidth=0.5, zorder=0)
    all_axes[0].set_yticks(range(len(labels)), labels)
    all_axes[0].tick_params(axis="y", length=0)
    return figure, all_axes


def plot_intervals(axes: Axes, rows: pd.DataFrame, column: str, is_filled: Iterable[bool]) -> None:
    """Plot ``rows[column]`` as dots in each row's ``color``, with intervals from ``_low`` to ``_high``."""
    positions, colors = np.arange(len(rows)), rows["color"].to_numpy(object)
    value, low, high = rows.reindex(columns=[column, f"{column}_low", f"{column}_high"]).to_numpy(float).T
    is_finite = np.isfinite(low) & np.isfinite(high)
    axes.hlines(positions[is_finite], low[is_finite], high[is_finite], colors=list(colors[is_finite]), linewidth=1.5)
    faces = np.where(list(is_filled), colors, "white")
    axes.scatter(value, positions, 24, facecolors=list(faces), edgecolors=list(colors), linewidths=1.1, zorder=3)


def set_regret_scale(axes: Axes, axis_name: Literal["x", "y"], values: np.ndarray) -> str:
    """Use a symlog axis if ``values`` has outliers, and return the caption sentence that says so."""
    values = values[np.isfinite(values)]
    if not len(values) or (largest := np.abs(values).max()) <= 2 * _LINEAR_THRESHOLD:
        return ""
    axis = getattr(axes, f"{axis_name}axis")
    getattr(axes, f"set_{axis_name}scale")(
        "symlog", linthresh=_LINEAR_THRESHOLD, linscale=max(1, np.log10(largest) / 1.5)
    )
    axes.autoscale(axis=axis_name)
    low, high = axis.get_view_interval()
    decades = int(np.log10(largest))
    log_ticks = [5, 10, 20] if largest < 25 else list(10.0 ** np.arange(decades, 0, -(decades // 3 + 1)))
    axis.set_ticks(
        [tick for tick in [*(-value for value in log_ticks), -2, -1, 0, 1, 2, *log_ticks] if low <= tick <= high]
    )
    _set_plain_ticks(axis)
    return f" The axis is logarithmic beyond {_LINEAR_THRESHOLD}."


def add_reference_line(axes: Axes, x: float, dashed: bool = False) -> None:
    """Add a vertical reference line at ``x``."""
    axes.axvline(x, color=GRAY, linewidth=0.7, linestyle=(0, (3, 2)) if dashed else "-", zorder=1)


def plot_heatmap(
    cells: pd.DataFrame, label: str, limits: tuple[float, float], spec: str = ".2f", colors: str = "YlOrBr"
) -> Figure:
    """Plot ``cells`` with its index and columns as labels, and annotate the values if they fit."""
    rows = [wrap_label(name) for name in cells.index]
    label_width, lines = measure_labels(rows)
    margin = 1.0 + label_width * CHARACTER_WIDTH  # the labels, and the color bar
    cell_width = float(np.clip((WIDTH - margin) / cells.shape[1], 0.13, 0.9))
    max_length = max(int(cell_width / CHARACTER_WIDTH) - 1, 3)
    columns = [wrap_label(name, max_length) for name in cells.columns]
    is_horizontal = all(len(word) <= max_length - 2 for name in cells.columns for word in re.split("[ ,/(]", name))
    if not (is_horizontal := is_horizontal and not any("…" in name for name in columns)):
        columns = [
            wrap_label(name, 22 if cell_width > 3 * LINE_HEIGHT else 46, int(np.clip(cell_width / LINE_HEIGHT, 1, 3)))
            for name in cells.columns
        ]
    label_height = (
        measure_labels(columns)[1] * LINE_HEIGHT if is_horizontal else measure_labels(columns)[0] * CHARACTER_WIDTH
    )
    body_height = max(len(rows) * (0.02 + LINE_HEIGHT * lines + 0.05 * (len(rows) < 15)), 1.0)
    figure = create_figure(0.4 + label_height + body_height, margin + cell_width * len(columns))
    axes, values = figure.subplots(), cells.to_numpy(float)
    axes.set_facecolor(LIGHT_GRAY)
    mesh = axes.pcolormesh(values, cmap=colors, vmin=limits[0], vmax=limits[1], edgecolors="white", linewidth=0.4)
    axes.set_xticks(np.arange(len(columns)) + 0.5, columns, rotation=0 if is_horizontal else 90)
    axes.set_yticks(np.arange(len(rows)) + 0.5, rows)
    axes.set(ylim=(len(rows), 0), xlabel=cells.columns.name)
    axes.tick_params(length=0, labeltop=True, labelbottom=False)
    axes.xaxis.set_label_position("top")
    axes.spines[:].set_visible(False)

    texts = {position: format_number(value, spec) for position, value in np.ndenumerate(values)}
    if values.size <= _MAX_ANNOTATED_CELLS and max(map(len, texts.values())) * CHARACTER_WIDTH < cell_width:
        for (row, column), text in texts.items():
            color = "white" if values[row, column] > limits[0] + 0.62 * (limits[1] - limits[0]) else BLACK
            axes.text(
                column + 0.5,
                row + 0.5,
                text,
                size=scale_font_size(8),
                ha="center",
                va="center",
                color=color,
                in_layout=False,
            )
    extend = ("neither", "min", "max", "both")[(values < limits[0]).any() + 2 * (values > limits[1]).any()]
    shrink = min(1, 2 / body_height)
    bar = figure.colorbar(mesh, label=label, extend=extend, shrink=shrink, aspect=body_height * shrink / 0.11, pad=0.02)
    bar.ax.spines[:].set_visible(False)
    bar.set_ticks(ticks := list(np.linspace(*limits, 3)), labels=[format_number(tick, spec) for tick in ticks])
    return figure


def set_sweep_axis(axes: Axes, key: str, values: pd.Series) -> None:
    """Set ticks at the swept ``values``, on a logarithmic x axis if that spaces them more evenly."""
    swept = np.unique(values.dropna())
    if (
        swept[0] > 0
        and len(swept) > 2
        and _compute_spacing_variation(np.log(swept)) < _compute_spacing_variation(swept)
    ):
        axes.set_xscale("log")
        axes.set_xticks([], minor=True)
    positions = np.log(swept) if axes.get_xscale() == "log" else swept
    ticks = [0]
    for index, position in enumerate(positions):
        if position - positions[ticks[-1]] >= np.ptp(positions) / _MAX_TICKS:
            ticks.append(index)
    axes.set_xticks(swept[ticks], [format_number(value, "g") for value in swept[ticks]])
    axes.set_xlabel(wrap_label(key, 26))


def _compute_spacing_variation(positions: np.ndarray) -> float:
    return float(np.diff(positions).std() / np.ptp(positions))
