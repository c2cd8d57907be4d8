"""Run suites and keep their figures, or write the figures that were kept into the manual."""

import argparse
import importlib
import pkgutil
import time
from pathlib import Path

from .frame import report
from .frame.figures import Table


def run(name: str, machine: str) -> list[Table]:
    """Run a suite.  Its tables are kept only if it ends well, so that none is kept in part."""
    began = time.monotonic()
    tables: dict[str, Table] = {}
    for figure in importlib.import_module(f"bench.{name}").figures():
        print(report.describe(figure), flush=True)
        if figure.table not in tables:
            tables[figure.table] = Table(figure.table, f"make bench B={name}", machine)
        tables[figure.table].figures.append(figure)
    for table in tables.values():
        table.save()
    print(f"{name} took {time.monotonic() - began:.0f} s\n", flush=True)
    return list(tables.values())


def is_suite(name: str) -> bool:
    return not name.startswith("_") and callable(getattr(importlib.import_module(f"bench.{name}"), "figures", None))


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench", description=__doc__)
    parser.add_argument("suites", nargs="*", help="the suites to run; by default, all")
    parser.add_argument("--publish", action="store_true", help="run nothing, and rewrite the manual's tables")
    arguments = parser.parse_args()
    if arguments.publish:
        report.publish(Table.saved())
        return

    modules = [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)])]
    for name in arguments.suites:
        if name not in modules or not is_suite(name):
            parser.error(f"there is no suite {name!r}; choose from: {' '.join(filter(is_suite, modules))}")

    machine = report.machine()
    tables = [table for name in arguments.suites or filter(is_suite, modules) for table in run(name, machine)]
    judged = [figure for table in tables for figure in table.figures if figure.target]
    missed = [figure for figure in judged if not figure.met]
    print(f"{len(judged) - len(missed)} of {len(judged)} targets met", *map(report.describe, missed), sep="\n  ")


if __name__ == "__main__":
    main()
