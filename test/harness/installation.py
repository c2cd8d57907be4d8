"""A private copy of a PostgreSQL installation, with tippy added.

PostgreSQL finds its files relative to its programs, so a copy under another
root works as it is.
"""

import os
import shutil
import subprocess
from pathlib import Path

# Variables of make, for a build whose speed does not matter.
QUICK_BUILD = ("COPT=-O0 -g0", "CXXFLAGS=-O0")


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


class Installation:
    """The copy, under "root", of the installation that the program "pg_config" belongs to."""

    def __init__(self, pg_config: str, root: Path) -> None:
        self._pg_config = pg_config
        self.root = root
        self.major_version = int(self.pg_config("version").split()[1].split(".")[0])
        self.bindir = self._relocated("bindir")
        self.pkglibdir = self._relocated("pkglibdir")
        self.sharedir = self._relocated("sharedir")

    def pg_config(self, option: str) -> str:
        """Ask about the original installation."""
        return subprocess.check_output([self._pg_config, f"--{option}"], text=True).strip()

    def _relocated(self, option: str) -> Path:
        return self.root / self.pg_config(option).lstrip("/")

    def copy(self) -> None:
        """Make the copy, without tippy."""
        # conda's builds have their paths patched in, and only conda can move them.
        prefix = Path(self.pg_config("bindir")).parent
        if (prefix / "conda-meta").exists():
            clone = ["micromamba", "create", "--quiet", "--yes", "--offline", f"--clone={prefix}"]
            subprocess.run([*clone, f"--prefix={self.bindir.parent}"], check=True)
            return

        for option in ("bindir", "pkglibdir", "sharedir"):
            shutil.copytree(
                self.pg_config(option),
                self._relocated(option),
                symlinks=True,
                ignore=shutil.ignore_patterns("tippy*", "bitcode", "man", "doc"),
                copy_function=_link_or_copy,
                dirs_exist_ok=True,
            )

    def install(self, source: Path, *variables: str) -> None:
        """Make the copy, and install tippy in it by running make, with the variables, in "source"."""
        self.copy()

        # pgTAP is plain SQL, so Debian's package serves any server.
        if not (self.sharedir / "extension/pgtap.control").exists():
            for file in Path("/usr/share/postgresql").glob("*/extension/pgtap*"):
                shutil.copy(file, self.sharedir / "extension")

        make = ["make", "-s", f"-j{os.cpu_count()}", "install", f"DESTDIR={self.root}", f"PG_CONFIG={self._pg_config}"]
        subprocess.run([*make, *variables], cwd=source, check=True)
        for directory, _, _ in os.walk(self.root):
            os.chmod(directory, 0o755)
