"""Usage: python -m rdma KERNEL_DIRECTORY [PYTEST_ARGUMENT]..."""

import os
import shlex
import shutil
import subprocess
import sys
import threading
from pathlib import Path

from harness import REPOSITORY, workspace
from harness.workspace import PARENT_VARIABLE

HERE = Path(__file__).parent
TIMEOUT = 1800


def guest_command(arguments: list[str]) -> str:
    """The guest's harness uses the installation that this one has made."""
    workspace().share()
    logs = REPOSITORY / "build/logs"
    logs.mkdir(exist_ok=True)
    environment = {name: os.environ[name] for name in (PARENT_VARIABLE, "PG_CONFIG", "PATH")}
    environment |= {"TMPDIR": "/dev/shm", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONDONTWRITEBYTECODE": "1"}
    user = ["setpriv", f"--reuid={os.getuid()}", f"--regid={os.getgid()}", "--clear-groups"]
    settings = ["env", f"--chdir={REPOSITORY}", *(f"{name}={value}" for name, value in environment.items())]
    pytest = [sys.executable, "-m", "pytest", "-c", "test/pytest.ini", "-p", "xdist.plugin", "-v", "--color=no"]
    return f"mount -t tmpfs tmpfs {shlex.quote(str(logs))} && " + shlex.join(
        [*user, *settings, *pytest, str(HERE / "guest.py"), *arguments]
    )


def make_initramfs(kernel: Path, command: str) -> Path:
    tree = workspace().directory / "initramfs"
    shutil.copytree(kernel / "modules", tree / "modules")
    (tree / "bin").mkdir()
    shutil.copy("/bin/busybox", tree / "bin")
    shutil.copy(HERE / "init.sh", tree / "init")
    (tree / "command").write_text(command)

    image = tree.with_suffix(".cpio")
    names = "".join(f"{path.relative_to(tree)}\n" for path in sorted(tree.rglob("*")))
    subprocess.run(["cpio", "--quiet", "-o", "-H", "newc", "-O", image], input=names.encode(), cwd=tree, check=True)
    return image


def main(kernel: Path, arguments: list[str]) -> int:
    # The guest has a /dev/shm of its own, so it would not see a workspace there.
    os.environ.setdefault("TMPDIR", "/tmp")
    image = make_initramfs(kernel, guest_command(arguments))
    machine: list[str | Path] = [
        *("qemu-system-x86_64", "-accel", "tcg", "-cpu", "Nehalem", "-smp", "2", "-m", "1536", "-nic", "none"),
        *("-nodefaults", "-display", "none", "-serial", "stdio", "-no-reboot"),
        *("-kernel", kernel / "vmlinuz", "-initrd", image),
        *("-append", "console=ttyS0 quiet loglevel=2 panic=-1 mitigations=off"),
        *("-virtfs", "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap"),
    ]
    passed = False
    user = {"user": None, "group": None, "extra_groups": None}
    with workspace().spawn(machine, stdout=subprocess.PIPE, errors="replace", **user) as guest:
        assert guest.stdout
        alarm = threading.Timer(TIMEOUT, guest.kill)
        alarm.start()
        try:
            for line in guest.stdout:
                print(line, end="", flush=True)
                passed |= line.strip() == "The guest has passed."
        finally:
            alarm.cancel()
            guest.kill()
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2:]))
