"""A temporary directory with a private PostgreSQL that has this checkout's build installed.

Data directories, which are made and removed all the time, go in a second
directory, in memory if there is plenty.  Nothing else is written, and the
janitor removes both when this process ends.
"""

import atexit
import functools
import os
import pwd
import random
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from . import processes
from .installation import Installation

if TYPE_CHECKING:
    from .daemon import Daemon

REPOSITORY = Path(__file__).resolve().parents[2]

# Names the directory of a workspace whose installation this process shares.
PARENT_VARIABLE = "TIPPY_PARENT_WORKSPACE"

PLENTY_OF_MEMORY = 8 * 1024**3

_port_claims: list[socket.socket] = []


def free_port() -> int:
    """A port that stays ours even while nothing listens on it.

    It lies below the range that the kernel gives to outgoing connections, and
    an abstract socket named after it keeps other runs of the harness away.
    """
    for port in random.SystemRandom().sample(range(10000, 30000), 1000):
        claim = socket.socket(socket.AF_UNIX)
        try:
            claim.bind(f"\0tippy-port-{port}")
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", port))
        except OSError:
            claim.close()
            continue
        _port_claims.append(claim)
        return port
    raise RuntimeError("found no free port")


def _memory_directory() -> str | None:
    """A file system in memory, unless there is too little or the user has chosen where temporary files go."""
    path = "/dev/shm"
    if "TMPDIR" in os.environ or not os.access(path, os.W_OK):
        return None
    return path if min(shutil.disk_usage(path).free, psutil.virtual_memory().available) >= PLENTY_OF_MEMORY else None


class Workspace(Installation):
    def __init__(self) -> None:
        self.directory = Path(tempfile.mkdtemp(prefix="tippy-"))
        self._scratch = Path(tempfile.mkdtemp(prefix="tippy-", dir=_memory_directory()))
        self.daemons: list[Daemon] = []
        self._janitor = subprocess.Popen(
            [sys.executable, processes.__file__, self._scratch, self.directory],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            text=True,
            start_new_session=True,
        )
        atexit.register(self._janitor.communicate)

        # PostgreSQL refuses to run as root.
        self._owner = pwd.getpwnam("nobody") if os.geteuid() == 0 else None
        self.give(self.directory)
        self.give(self._scratch)

        root = Path(os.environ.get(PARENT_VARIABLE, self.directory)) / "install"
        super().__init__(os.environ.get("PG_CONFIG", "pg_config"), root)
        self.template = root / "template"
        self.node_template = root / "node-template"
        if PARENT_VARIABLE not in os.environ:
            self.install(REPOSITORY)
            self.template.symlink_to(self.initdb(self))
            self.node_template.symlink_to(self._add_peer_role(self.template))

    def _add_peer_role(self, template: Path) -> Path:
        path = self.new_directory("template")
        self.run("cp", "--archive", f"{template}/.", path)
        self.run(
            self.bindir / "postgres", "--single", "-F", "-D", path, "postgres", stdin="CREATE ROLE tippy_peer LOGIN"
        )
        return path

    def share(self) -> None:
        """Have the harnesses in processes that start from now on use this one's installation."""
        os.environ[PARENT_VARIABLE] = str(self.root.parent)

    def initdb(self, installation: Installation, *options: str) -> Path:
        """A new data directory, for servers to copy."""
        path = self.new_directory("template")
        usual = ["--no-sync", "--auth=trust", "--username=postgres", "--encoding=UTF8", "--locale=C"]
        self.run(installation.bindir / "initdb", *usual, *options, path)

        # The WAL is mostly zeros, which need not be copied.
        for segment in path.glob("pg_wal/0*"):
            self.run("fallocate", "--dig-holes", segment, check=False)
        return path

    def give(self, path: Path) -> None:
        """Make a file or a tree the property of the user that the servers run as."""
        if self._owner:
            for file in (path, *path.rglob("*")):
                os.chown(file, self._owner.pw_uid, self._owner.pw_gid, follow_symlinks=False)

    def new_directory(self, name: str, on_disk: bool = False) -> Path:
        """An empty directory that the servers may write to."""
        path = Path(tempfile.mkdtemp(prefix=f"{name}-", dir=self.directory if on_disk else self._scratch))
        self.give(path)
        return path

    def environment(self) -> dict[str, str]:
        """The caller's environment, less whatever would point a program at another server."""
        kept = {name: value for name, value in os.environ.items() if not name.startswith(("PG", "ETCD"))}
        return kept | {"PATH": f"{self.bindir}:{kept['PATH']}", "HOME": str(self.directory), "LC_ALL": "C.UTF-8"}

    def spawn(self, command: Sequence[str | Path], **options: Any) -> "subprocess.Popen[str]":
        """Start a program as the servers' user, with the private PostgreSQL first on its path."""
        if self._owner:
            options = {"user": self._owner.pw_uid, "group": self._owner.pw_gid, "extra_groups": []} | options
        options["env"] = self.environment() | options.get("env", {})
        options.setdefault("cwd", self.directory)
        options.setdefault("stdin", subprocess.DEVNULL)
        process = subprocess.Popen(command, text=True, start_new_session=True, **options)
        print(process.pid, file=self._janitor.stdin, flush=True)
        return process

    def run(
        self, *command: str | Path, stdin: str = "", check: bool = True, **options: Any
    ) -> "subprocess.CompletedProcess[str]":
        """Run a program to its end, as spawn() starts it, and capture its output."""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with self.spawn(command, **(pipes | options)) as process:
            try:
                output, errors = process.communicate(stdin)
            finally:
                process.kill()
        if check and process.returncode != 0:
            raise RuntimeError(f"{command[0]} exited with status {process.returncode}:\n{output}{errors or ''}")
        return subprocess.CompletedProcess(command, process.returncode, output, errors)

    def build_module(self, source: Path) -> str:
        """Compile a test's C file against tippy's headers, and return the path by which a server can load it."""
        library = self.directory / f"{source.parent.name}_{source.stem}.so"
        includes = [f"-I{REPOSITORY / 'src'}", *(f"-I{self.pg_config(o)}" for o in ("includedir-server", "includedir"))]
        subprocess.run(["cc", "-shared", "-fPIC", "-Wall", "-Werror", *includes, source, "-o", library], check=True)
        library.chmod(0o755)
        return str(library)

    @functools.cached_property
    def sanitizer_environment(self) -> dict[str, str]:
        """What a server that was built without sanitizers needs to load a tippy that was built with them."""
        if "address" not in os.environ.get("SANITIZE", ""):
            return {}

        # AddressSanitizer finds the C++ runtime only if that is loaded from the start.
        runtimes = [
            subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()
            for name in ("libasan.so", "libstdc++.so")
        ]

        # Left to start on the first malloc(), it may do so under a lock of glibc's and deadlock.
        starter = self.directory / "start_asan.so"
        options = ["-shared", "-fPIC", "-fsanitize=address", "-Wl,-z,initfirst", "-xc", "/dev/null"]
        subprocess.run(["gcc", *options, "-o", starter], check=True)
        starter.chmod(0o755)

        # PostgreSQL leaves its memory to the kernel at exit, and measures its own stack.
        return {
            "LD_PRELOAD": " ".join([*runtimes, str(starter)]),
            "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:abort_on_error=1",
            "UBSAN_OPTIONS": "print_stacktrace=1",
        }


@functools.cache
def workspace() -> Workspace:
    """This process's workspace, made on first use."""
    return Workspace()
