"""Tables in Markdown, and their places in the manual.

A page names a table between two lines, and whatever stands between them is replaced:

    <!-- bench: NAME -->        or, to have a chart above it,        <!-- bench: NAME chart -->
    <!-- /bench -->
"""

import os
import re
from collections.abc import Iterable
from pathlib import Path

import psutil

from harness import REPOSITORY, workspace

from .figures import Figure, Table

BUSY_LOAD = 2
CHARTS = REPOSITORY / "docs/charts"
PLACE = re.compile(r"^(?P<mark><!-- bench: (?P<name>\S+)(?P<chart> chart)? -->\n).*?(?=^<!-- /bench -->)", re.M | re.S)


def machine() -> str:
    """Call it before the first suite, whose own work would count as load."""
    load = os.getloadavg()[0]
    busy = f", begun at a load average of {load:.0f}" if load >= BUSY_LOAD else ""
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M)
    cores = f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else os.uname().machine}"
    memory = f"{psutil.virtual_memory().total / 1024**3:.0f} GB of memory"
    return f"{cores}, {memory}, PostgreSQL {workspace().pg_config('version').split()[1]}{busy}"


def number(value: float) -> str:
    """Three significant digits, or all that stand before the point."""
    return f"{value:,.0f}" if abs(value) >= 99.95 or value == 0 else f"{value:#.3g}"


def describe(figure: Figure) -> str:
    values = ", ".join(f"{name} {number(value)}" for name, value in figure.values.items())
    ratio = "" if figure.ratio is None else f"; ratio {number(figure.ratio)}"
    verdict = "" if figure.target is None else f"; target {figure.target} {'met' if figure.met else 'MISSED'}"
    return f"{figure.table}: {figure.work} ({figure.unit}): {values}{ratio}{verdict}"


def markdown(table: Table) -> str:
    rivals = {figure.rival for figure in table.figures} - {None}
    only_rival = rivals.pop() if len(rivals) == 1 else None

    def cells(figure: Figure) -> dict[str, str]:
        ratio = "" if figure.ratio is None else number(figure.ratio) + ("" if only_rival else f" of {figure.rival}")
        return {
            "work": figure.work,
            "unit": figure.unit,
            **{name: number(figure.values[name]) if name in figure.values else "" for name in table.headings},
            f"tippy / {only_rival}" if only_rival else "ratio": ratio,
            "target": str(figure.target or ""),
            "met": {True: "yes", False: "**no**", None: ""}[figure.met],
        }

    rows = [cells(figure) for figure in table.figures]
    columns = [column for column in rows[0] if any(row[column] for row in rows)]
    lines = [columns, ["---"] * len(columns), *([row[column] for column in columns] for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) + f"\n`{table.command}` on {table.machine}.\n"


def publish(tables: Iterable[Table]) -> None:
    """Write the tables, and their charts, into the pages that name them.  Other places stay as they are."""
    from .charts import draw  # matplotlib is slow to load, and measuring does not need it

    by_name = {table.name: table for table in tables}
    unplaced = set(by_name)
    for page in [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]:

        def fill(place: re.Match[str], page: Path = page) -> str:
            table = by_name.get(place["name"])
            if table is None:
                print(f"{page.name}: {place['name']} has not been measured, and stays as it is")
                return place[0]
            unplaced.discard(table.name)
            picture = ""
            if place["chart"]:
                path = CHARTS / f"{table.name}.svg"
                draw(table, path)
                picture = f"![A chart of the table below]({os.path.relpath(path, page.parent)})\n\n"
            return f"{place['mark']}{picture}{markdown(table)}"

        page.write_text(PLACE.sub(fill, page.read_text()))
    for name in sorted(unplaced):
        print(f"no page has a place for {name}")
