"""Run pgTAP scripts and isolation specs."""

import re
import shutil
from pathlib import Path

from .database import Database
from .workspace import REPOSITORY, workspace


class ScriptFailure(Exception):
    pass


def run_pgtap(database: Database, script: Path) -> None:
    """Fail unless the script runs to its end and all the tests of its plan pass."""
    database.sql("CREATE EXTENSION pgtap")
    output = database.psql(script.read_text(), "--no-align", "--tuples-only")
    planned = re.findall(r"^1\.\.(\d+)$", output, re.MULTILINE)
    passed = len(re.findall(r"^ok \d+", output, re.MULTILINE))
    if passed == 0 or planned != [str(passed)] or re.search(r"^not ok", output, re.MULTILINE):
        rest = "\n".join(line for line in output.splitlines() if not line.startswith("ok "))
        raise ScriptFailure(f"{passed} tests passed; the rest of the output was:\n{rest}")


def suite_program(name: str) -> Path:
    """pg_regress or pg_isolation_regress, in the private installation."""
    return next((workspace().pkglibdir / "pgxs/src/test").glob(f"*/{name}"))


def run_spec(database: Database, spec: Path) -> None:
    """Fail unless the spec prints what expected/NAME.out, beside its folder, holds."""
    scratch = workspace().new_directory(spec.stem)
    expected = spec.parent.parent / "expected"
    (scratch / "specs").mkdir()
    (scratch / "expected").mkdir()
    (scratch / "expected" / f"{spec.stem}.out").touch()
    shutil.copy(spec, scratch / "specs")
    for file in expected.glob(f"{spec.stem}*.out"):
        shutil.copy(file, scratch / "expected")
    workspace().give(scratch)

    options = ["--use-existing", f"--dbname={database.dbname}", f"--bindir={workspace().bindir}", "--outputdir=."]
    result = database.run(suite_program("pg_isolation_regress"), *options, spec.stem, cwd=scratch, check=False)
    if result.returncode == 0:
        return
    differences = scratch / "regression.diffs"
    if result.returncode != 1 or not differences.exists():
        raise ScriptFailure(result.stdout + result.stderr)
    kept = REPOSITORY / "build/results"
    shutil.copytree(scratch / "results", kept, dirs_exist_ok=True)
    raise ScriptFailure(f"{differences.read_text()}\nThe output is in {kept / spec.stem}.out.")
