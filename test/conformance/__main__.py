"""Run the suites, and fail on a crash or on a difference that known-differences.txt does not list."""

import argparse
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from harness import REPOSITORY, Server, workspace
from harness.scripts import suite_program

KNOWN_DIFFERENCES = Path(__file__).with_name("known-differences.txt")
RESULTS = REPOSITORY / "build/conformance"
TIMEOUT = 1800
STEP_TIMEOUT = {"PGISOLATIONTIMEOUT": "30", "PG_TEST_TIMEOUT_DEFAULT": "15"}


@dataclass(frozen=True)
class Suite:
    name: str
    program: str
    schedule: str
    dbname: str


SUITES = {
    "regress": Suite("regress", "pg_regress", "parallel_schedule", "regression"),
    "isolation": Suite("isolation", "pg_isolation_regress", "isolation_schedule", "isolation_regression"),
}


@dataclass(frozen=True)
class Outcome:
    tests: list[str]
    failed: set[str]
    crashes: list[str]
    directory: Path

    def output(self, test: str) -> bytes:
        return (self.directory / "results" / f"{test}.out").read_bytes()


def build_regress_modules(source: Path, inputs: Path) -> None:
    """Put the C functions that the regression tests load beside the tests."""
    flags = [f"-I{workspace().pg_config('includedir-server')}", *workspace().pg_config("cppflags").split()]
    module = source / "src/test/regress/regress.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-O1", "-w", *flags, module, "-o", inputs / "regress.so"], check=True)
    for name in ("autoinc.so", "refint.so"):
        shutil.copy(workspace().pkglibdir / name, inputs)


def run_suite(suite: Suite, source: Path, psql: Path, method: str) -> Outcome:
    scratch = workspace().new_directory(suite.name)
    shutil.copytree(source / "src/test" / suite.name, scratch, dirs_exist_ok=True)
    if suite.name == "regress":
        build_regress_modules(source, scratch)
    shutil.copy(psql, scratch)
    workspace().give(scratch)

    preload = "tippy" if method == "tippy" else None
    with Server({"shared_preload_libraries": preload, "shared_buffers": None}, name=method) as server:
        database = server.create_database(suite.dbname, extension=method == "tippy")
        server.sql(f"ALTER DATABASE {suite.dbname} SET default_table_access_method = {method}")
        options = [f"--dbname={suite.dbname}", f"--schedule={suite.schedule}", f"--bindir={scratch}"]
        options += ["--use-existing", "--inputdir=.", "--outputdir=.", f"--dlpath={scratch}"]
        program = suite_program(suite.program)
        report = database.run("timeout", str(TIMEOUT), program, *options, cwd=scratch, env=STEP_TIMEOUT, check=False)
        crashes = server.take_crashes()

    kept = RESULTS / f"{suite.name}-{method}"
    shutil.rmtree(kept, ignore_errors=True)
    shutil.copytree(scratch / "results", kept / "results")
    shutil.copy(server.log_path, kept / "server.log")
    (kept / "report.txt").write_text(report.stdout + report.stderr)
    if (scratch / "regression.diffs").exists():
        shutil.copy(scratch / "regression.diffs", kept)
    if report.returncode not in (0, 1):
        sys.exit(f"{suite.program} did not finish on {method}; see {kept}")

    # Version 16 changed the report to TAP.  What it does not call ok has failed.
    schedule = (scratch / suite.schedule).read_text()
    tests = " ".join(re.findall(r"^test:(.*)", schedule, re.MULTILINE)).split()
    passed = re.findall(r"(\S+) +\.\.\. ok ", report.stdout) + re.findall(r"(?m)^ok \d+ +[-+] (\S+)", report.stdout)
    return Outcome(tests, set(tests) - set(passed), crashes, kept)


def known_differences() -> dict[str, str]:
    lines = [line for line in KNOWN_DIFFERENCES.read_text().splitlines() if line and not line.startswith("#")]
    return dict(line.split(maxsplit=1) for line in lines)


def judge(suite: Suite, heap: Outcome, tippy: Outcome) -> bool:
    """Print how tippy did, and return whether that is acceptable."""
    total = len(tippy.tests)
    print(f"{suite.name}: of {total}, tippy passes {total - len(tippy.failed)} and heap {total - len(heap.failed)}")
    known = known_differences()
    acceptable = not tippy.crashes
    for test in tippy.tests:
        reason = known.get(f"{suite.name}/{test}")
        if test not in tippy.failed:
            if reason:
                print(f"  passes, though listed  {test}")
        elif reason:
            print(f"  known  {test}: {reason}")
        elif test in heap.failed and tippy.output(test) == heap.output(test):
            print(f"  fails exactly as on heap  {test}")
        else:
            print(f"  NEW DIFFERENCE  {test}")
            acceptable = False
    for crash in tippy.crashes:
        print(f"  CRASH  {crash}")
    print(f"  The outputs, the differences and the log are in {tippy.directory}.", flush=True)
    return acceptable


def main() -> int:
    parser = argparse.ArgumentParser(prog="conformance", description=__doc__)
    parser.add_argument("--source", type=Path, required=True, help="a source tree of the server's major version")
    parser.add_argument("--psql", type=Path, required=True, help="psql, built from that tree")
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"{' or '.join(SUITES)}; both by default")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"there is no suite {unknown.pop()!r}")

    verdicts = []
    for suite in (SUITES[name] for name in arguments.suites or SUITES):
        print(f"Running the suite {suite.name} on heap, then on tippy.", flush=True)
        heap, tippy = (run_suite(suite, arguments.source, arguments.psql, method) for method in ("heap", "tippy"))
        verdicts.append(judge(suite, heap, tippy))
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
