"""Look at a cluster's records, and at how its nodes refuse."""

import base64
import json
import shutil

import psycopg
import pytest

from harness import wait_until, workspace

PREFIX = "/tippy/postgres/"
ONE = {"east": ["a"]}
TWO = {"east": ["a", "b"]}


def records(etcd, prefix=PREFIX):
    """The values under a prefix, by the rest of their keys."""
    pairs = json.loads(etcd.ctl("get", "--prefix", "--write-out=json", prefix)).get("kvs", [])
    return {
        base64.b64decode(pair["key"]).decode().removeprefix(prefix): json.loads(base64.b64decode(pair["value"]))
        for pair in pairs
    }


def put(etcd, key, value):
    etcd.ctl("put", PREFIX + key, json.dumps(value))


def revision(etcd):
    return json.loads(etcd.ctl("get", "--write-out=json", "none"))["header"]["revision"]


def replace_data(etcd, source=None):
    """Restart etcd without data, or with a copy of a "member" directory."""
    etcd.kill()
    shutil.rmtree(etcd.directory / "member")
    if source:
        shutil.copytree(source, etcd.directory / "member")
        workspace().give(etcd.directory)
    etcd.start()


def sets(etcd, kind):
    """Each primary's followers, synchronous or caught_up."""
    return {key[len("logs/") :]: set(log[kind]) for key, log in records(etcd).items() if key.startswith("logs/")}


def states(node):
    return dict(node.sql("SELECT node, state FROM tippy.nodes"))


def leaders(node):
    return node.column("SELECT node FROM tippy.nodes WHERE is_leader")


def worker_pid(node, kind):
    query = "SELECT pid FROM pg_stat_activity WHERE backend_type = %s AND datname IS NOT DISTINCT FROM %s"
    return wait_until(lambda: node.column(query, [kind, None if kind == "tippy launcher" else "postgres"]), kind)[0]


def refusal(database, statement, sqlstate):
    """The message, detail and hint of the error that a statement must raise."""
    with pytest.raises(psycopg.Error) as caught:
        database.sql(statement)
    diag = caught.value.diag
    text = "\n".join(filter(None, [diag.message_primary, diag.message_detail, diag.message_hint]))
    assert diag.sqlstate == sqlstate, text
    return text


def warnings(database, statement):
    found = []
    with database.connect() as session:
        session.add_notice_handler(lambda notice: found.append(f"{notice.message_primary}\n{notice.message_detail}"))
        session.sql(statement)
    return "\n".join(found)


def self_signed(name, common_name=None):
    """A certificate for 127.0.0.1 that is its own authority, and its key."""
    directory = workspace().new_directory("certificates")
    certificate, key = str(directory / f"{name}.crt"), str(directory / f"{name}.key")
    kind = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes"]
    subject = [
        "-subj",
        f"/O={name}" + (f"/CN={common_name}" if common_name else ""),
        "-addext",
        "subjectAltName=IP:127.0.0.1",
    ]
    workspace().run("openssl", "req", "-x509", *kind, "-keyout", key, "-out", certificate, *subject)
    return certificate, key
