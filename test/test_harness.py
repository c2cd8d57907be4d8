"""The harness notices crashes, and cleans up however it ends."""

import os
import signal
import subprocess
import sys

import psutil

from harness import REPOSITORY, wait_until
from harness.processes import is_alive


def test_a_crash_is_noticed(make_server):
    server = make_server()
    with server.connect() as session:
        os.kill(session.info.backend_pid, signal.SIGABRT)
        server.wait_for_log("reinitializing")
    [crash] = server.take_crashes()
    assert "terminated by signal 6" in crash


def test_nothing_is_left_when_the_harness_is_killed():
    script = """if True:
        import signal
        from harness import Etcd, Server, workspace
        Etcd().start()
        server = Server().start()
        server.freeze()
        print(workspace().directory, server.directory, sep="\\n", flush=True)
        signal.pause()
    """
    with subprocess.Popen([sys.executable, "-c", script], cwd=REPOSITORY / "test", stdout=subprocess.PIPE) as harness:
        try:
            directories = [harness.stdout.readline().strip() for _ in range(2)]
            assert all(map(os.path.isdir, directories))
            started = psutil.Process(harness.pid).children(recursive=True)
        finally:
            harness.kill()
    assert len(started) > 3
    wait_until(lambda: not any(map(is_alive, started)) and not any(map(os.path.exists, directories)), "the janitor")
