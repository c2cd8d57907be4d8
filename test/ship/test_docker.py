"""docker/, without a Docker engine: buildah builds and runs the images, in network namespaces of this test's."""

import contextlib
import gzip
import json
import os
import signal
import subprocess

import psutil
import pytest

from harness import REPOSITORY, wait_until, workspace
from harness.daemon import Daemon

pytestmark = pytest.mark.timeout(3600)

STORE = REPOSITORY / "build/containers"
BUILDAH = ["buildah", f"--root={STORE}/images", f"--runroot={STORE}/run"]
PASSWORDS = {"POSTGRES_PASSWORD": 'it\'s a "secret" $1', "TIPPY_PEER_PASSWORD": r"pe:er\s' $ecret"}
DATA = "/var/lib/postgresql/data"


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout.strip()


def compose_config(environment):
    command = [os.environ["COMPOSE"], "--file=docker/compose.yaml", "--env-file=/dev/null", "config", "--format=json"]
    return subprocess.run(command, cwd=REPOSITORY, env=environment, capture_output=True, text=True)


@pytest.fixture(scope="module", autouse=True)
def images():
    if os.geteuid() != 0:
        pytest.fail("network namespaces take root")
    try:
        if "debian" not in run(*BUILDAH, "images"):
            base = run(*BUILDAH, "from", "scratch")
            run(*BUILDAH, "add", base, os.environ["BASE_IMAGE"], "/")
            run(*BUILDAH, "config", "--env=PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", base)
            run(*BUILDAH, "commit", "--rm", base, "debian:bookworm-slim")
        build = [*BUILDAH, "build", "--isolation=chroot", "--pull-never", "--layers", "--file=docker/Dockerfile"]
        run(*build, "--tag=tippy", "--build-arg=DEB_BUILD_OPTIONS=noopt noautodbgsym", ".", cwd=REPOSITORY)
        run(*build, "--tag=etcd", "--target=etcd", ".", cwd=REPOSITORY)
        yield
    finally:
        run(*BUILDAH, "rm", "--all")


class Network:
    """A bridge that leads nowhere, with a namespace for each of the hosts."""

    def __init__(self, names, cleanup):
        self.addresses = {name: f"10.0.0.{number}" for number, name in enumerate(names, 1)}
        for name in "bridge", *names:
            run("ip", "netns", "add", self.namespace(name))
            cleanup.callback(run, "ip", "netns", "delete", self.namespace(name))
        self.ip("bridge", "link add br0 up type bridge")
        for name, address in self.addresses.items():
            self.ip("bridge", f"link add name to-{name} master br0 up type veth peer eth0 netns {self.namespace(name)}")
            for command in f"address add {address}/24 dev eth0", "link set eth0 up", "link set lo up":
                self.ip(name, command)

    def namespace(self, name):
        return f"tippy-{os.getpid()}-{name}"

    def ip(self, name, command):
        run("ip", "-netns", self.namespace(name), *command.split())


class Container(Daemon):
    """Its directory is a volume, which starts as the image has that path."""

    def __init__(self, network, name, environment, image="tippy", volume=DATA, options=()):
        super().__init__(name, on_disk=True)
        hosts = [f"--add-host={host}:{address}" for host, address in network.addresses.items()]
        self.id = run(*BUILDAH, "from", "--pull-never", *hosts, image)
        self.config = json.loads(run(*BUILDAH, "inspect", self.id))["OCIv1"]["config"]
        run("cp", "--archive", f"{run(*BUILDAH, 'mount', self.id)}{volume}/.", self.directory)
        self.prefix = [
            *("nsenter", f"--net=/run/netns/{network.namespace(name)}", *BUILDAH, "run", "--isolation=chroot"),
            *(f"--volume={self.directory}:{volume}", *options),
            *(f"--env={variable}={value}" for variable, value in environment.items()),
            *(self.id, "--"),
        ]

    def start(self, command=None):
        command = [*self.config.get("Entrypoint", []), *(command or self.config["Cmd"])]
        self._launch([*self.prefix, *command], {}, user=None, group=None, extra_groups=None)
        return self

    def stop(self):
        """Signal the command, which is the first process that is not buildah's."""
        main = next(process for process in self.processes() if not process.cmdline()[0].startswith("buildah"))
        main.send_signal(signal.Signals[self.config.get("StopSignal", "SIGTERM")])
        return self.wait_for_exit()

    def wait_for_exit(self):
        return self._process.wait(300)

    def close(self):
        with contextlib.suppress(StopIteration, psutil.Error):
            self.stop()
        super().close()

    def wait_until_passes(self, *command):
        def passes():
            assert self.running, self.log()
            return subprocess.run([*self.prefix, *command], capture_output=True).returncode == 0

        wait_until(passes, f"{self.name} to pass {command}", timeout=300)

    def psql(self, query, *options, password=""):
        return run(*self.prefix, "env", f"PGPASSWORD={password}", "psql", "-XAtqw", "-Upostgres", *options, "-c", query)


@pytest.fixture
def make_container(cleanup):
    network = Network(["db"], cleanup)

    def make(environment, *options):
        container = Container(network, "db", environment, options=options)
        cleanup.callback(container.close)
        return container

    return make


@pytest.mark.parametrize("user", ["0", "12345"])
def test_a_single_server(make_container, user):
    files = workspace().new_directory("files")
    files.chmod(0o755)
    (files / "1.sql.gz").write_bytes(gzip.compress(b"CREATE TABLE t USING tippy AS SELECT 'one' AS word"))
    (files / "2.sh").write_text("docker_process_sql -c \"INSERT INTO t VALUES ('two')\"")
    (files / "password").write_text(f"\ufeff{PASSWORDS['POSTGRES_PASSWORD']}\r\n")
    environment = {
        "POSTGRES_USER": "ana",
        "POSTGRES_DB": "my shop",
        "POSTGRES_PASSWORD_FILE": "/docker-entrypoint-initdb.d/password",
        "POSTGRES_INITDB_ARGS": "--data-checksums --no-sync",
        "PGDATA": f"{DATA}/below",
    }
    container = make_container(environment, f"--volume={files}:/docker-entrypoint-initdb.d", f"--user={user}")
    query = "SELECT string_agg(word, ' '), current_setting('data_checksums'), current_setting('work_mem') FROM t"
    login = ["--host=db", "--username=ana", "--dbname=my shop"]

    # The second start finds the data, and runs no script.
    for _ in range(2):
        container.start(["-c", "work_mem=7MB"]).wait_until_passes("pg_isready", *login)
        assert container.psql(query, *login, password=PASSWORDS["POSTGRES_PASSWORD"]) == "one two|on|7MB"
        for role, password in ("ana", "guess"), ("tippy_peer", ""):
            with pytest.raises(subprocess.CalledProcessError):
                container.psql("SELECT", *login, f"--username={role}", password=password)
        assert container.stop() == 0
    assert "secret" not in container.log()


def test_there_is_no_default_password(make_container):
    container = make_container({}).start()
    assert container.wait_for_exit() == 1
    assert "set POSTGRES_PASSWORD" in container.log()
    for missing in PASSWORDS:
        refusal = compose_config({name: "x" for name in PASSWORDS if name != missing})
        assert refusal.returncode != 0
        assert missing in refusal.stderr


def test_a_failed_init_script_is_not_passed_over(make_container):
    files = workspace().new_directory("files")
    files.chmod(0o755)
    (files / "1.sql").write_text("SELECT 1 / 0")
    container = make_container(PASSWORDS, f"--volume={files}:/docker-entrypoint-initdb.d")
    for cause in "division by zero", "half made":
        assert container.start().wait_for_exit() != 0
        assert cause in container.log()


def test_the_services_of_the_compose_file_form_a_cluster(cleanup):
    config = compose_config(PASSWORDS)
    assert (config.returncode, config.stderr) == (0, "")
    services = json.loads(config.stdout.replace("$$", "$"))["services"]
    network = Network(services, cleanup)
    containers = {}
    for image in "etcd", "tippy":
        wave = {name: each for name, each in services.items() if each["build"].get("target", "tippy") == image}
        for name, service in wave.items():
            [volume] = service["volumes"]
            containers[name] = Container(network, name, service["environment"], image, volume["target"])
            cleanup.callback(containers[name].close)
            containers[name].start(service["command"])
        for name, service in wave.items():
            kind, *check = service["healthcheck"]["test"]
            containers[name].wait_until_passes(*(["sh", "-c"] if kind == "CMD-SHELL" else []), *check)

    sg1, va2 = containers["sg1"], containers["va2"]
    sg1.psql("CREATE TABLE t (id tippy.key PRIMARY KEY DEFAULT tippy.next_key()) USING tippy")
    for node in sg1, va2:
        node.psql("INSERT INTO t DEFAULT VALUES")
    assert va2.psql("SELECT (tippy.origin(id)).region FROM t ORDER BY 1").split() == ["singapore", "virginia"]
    expected = ["etcd is reached without TLS", "other nodes connect without TLS"]
    findings = "SELECT DISTINCT problem FROM tippy.check() ORDER BY 1"
    wait_until(lambda: sg1.psql(findings).splitlines() == expected, "no findings but those of README.md")
