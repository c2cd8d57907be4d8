"""The tutorial, as one shell script, on free ports."""

import contextlib
import re

from harness import free_port, workspace
from manual.pages import blocks, page

RESULT = re.compile(r"^--  (.*)$", re.MULTILINE)
MARK = "result: "


def as_shell(language, text):
    if language == "sh":
        return text.replace("$(pg_config --bindir)", str(workspace().bindir))
    command, statements = text.removeprefix("-- ").split("\n", 1)
    return f"{command} -qAt -F ' | ' -v ON_ERROR_STOP=1 <<'END' | sed 's/^/{MARK}/'\n{statements}END\n"


def test_the_tutorial_prints_what_it_says():
    examples = blocks(page("tutorial"), "sh", "sql")
    script = "set -eo pipefail\ntrap 'kill %1' ERR\n" + "".join(as_shell(*example) for example in examples)
    for port in set(re.findall(r"\b54\d\d\b", script)):
        script = script.replace(port, f"PORT{port[2:]}_")
    ports = {name: str(free_port()) for name in set(re.findall(r"PORT\d\d_", script))}
    script = re.sub(r"PORT\d\d_", lambda match: ports[match[0]], script)

    directory = workspace().new_directory("tutorial")
    try:
        # Into a file, since the servers would keep a pipe open.
        workspace().run(
            "bash", "-c", f"exec >output 2>&1\n{script}", cwd=directory, env=workspace().sanitizer_environment
        )
    except RuntimeError as error:
        raise AssertionError((directory / "output").read_text()) from error
    finally:
        for started in directory.glob("*/postmaster.pid"):
            with contextlib.suppress(RuntimeError):
                workspace().run("pg_ctl", "stop", "--mode=immediate", f"--pgdata={started.parent}")

    printed = re.findall(f"^{MARK}(.*)$", (directory / "output").read_text(), re.MULTILINE)
    assert printed == [line for language, text in examples if language == "sql" for line in RESULT.findall(text)]
