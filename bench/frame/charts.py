"""Bar charts as small SVG files, which are the same whenever the figures are."""

from pathlib import Path
from typing import Any

import matplotlib
import matplotlib.figure

from .figures import Table
from .report import number

TIPPY = "#d55e00"
PEERS = ["#0072b2", "#56b4e9", "#009e73", "#999999", "#cc79a7"]
STYLE = {"svg.fonttype": "none", "svg.hashsalt": "tippy", "font.size": 9}


def draw(table: Table, path: Path) -> None:
    """Show the values if they have one unit and several peers, and otherwise the ratios with their targets."""
    with matplotlib.rc_context(STYLE):
        chart = matplotlib.figure.Figure()
        axes = chart.subplots()
        has_one_unit = len({figure.unit for figure in table.figures}) == 1
        bars = _values(table, axes) if has_one_unit and len(table.headings) != 2 else _ratios(table, axes)
        axes.invert_yaxis()
        axes.margins(x=0.08, y=0.02)
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(left=False)
        if axes.get_legend_handles_labels()[0]:
            axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3, frameon=False)
        chart.set_size_inches(6.5, 0.6 + bars * 0.17)
        path.parent.mkdir(exist_ok=True)
        chart.savefig(path, bbox_inches="tight", metadata={"Date": None, "Creator": None})


def _values(table: Table, axes: Any) -> float:
    """Draw a group of bars for each figure, and return the height, counted in bars."""
    names = table.headings
    step = len(names) + 1
    rows = [figure.values for figure in table.figures]
    for offset, name in enumerate(names):
        values = {index * step + offset: row[name] for index, row in enumerate(rows) if name in row}
        colour = PEERS[(offset - 1) % len(PEERS)] if offset else TIPPY
        bars = axes.barh(list(values), list(values.values()), height=0.9, color=colour, label=name)
        axes.bar_label(bars, [number(value) for value in values.values()], padding=3, fontsize=8)
    middles = [index * step + (len(names) - 1) / 2 for index in range(len(rows))]
    axes.set_yticks(middles, [figure.work for figure in table.figures])
    axes.set_xlabel(table.figures[0].unit)
    return len(rows) * step * 0.8


def _ratios(table: Table, axes: Any) -> float:
    """Draw a bar for each figure that has a ratio, and return the height, counted in bars."""
    figures = [figure for figure in table.figures if figure.ratio is not None]
    rivals = dict.fromkeys(str(figure.rival) for figure in figures)
    ratios = [figure.ratio or 0 for figure in figures]
    bars = axes.barh(range(len(figures)), ratios, height=0.6, color=TIPPY)
    axes.bar_label(bars, [number(ratio) for ratio in ratios], padding=5, fontsize=8)
    targets = {index: figure.target.bound for index, figure in enumerate(figures) if figure.target}
    if targets:
        axes.scatter(list(targets.values()), list(targets), marker="|", s=200, color="black", label="target", zorder=3)
    axes.axvline(1, color=PEERS[0], linewidth=0.8)
    axes.set_yticks(range(len(figures)), [f"{figure.work} ({figure.unit})" for figure in figures])
    axes.set_xlabel(f"tippy / {' or '.join(rivals)}")
    return len(figures) * 1.5
