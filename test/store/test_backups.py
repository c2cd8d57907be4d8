"""Dumps, base backups, point-in-time recovery and standbys."""

import contextlib
import random
import shutil
import subprocess

import pytest

from harness import ServerError, wait_until, workspace
from store.helpers import Faults, base_backup, make_standby, stat, store_files, wait_for_replay
from store.load import BUSY, Load, check_copy, check_tables

CONTENTS = "SELECT id, version, md5(body) FROM stored ORDER BY id"


def archiving(make_server):
    archive = workspace().new_directory("archive")
    primary = make_server(BUSY | {"archive_mode": True, "archive_command": f"cp %p {archive}/%f"})
    return primary, BUSY | {"restore_command": f"cp {archive}/%f %p"}


def recover(make_server, backup, settings):
    (backup / "recovery.signal").touch()
    server = make_server(settings, data=backup)
    wait_until(lambda: not server.value("SELECT pg_is_in_recovery()"), "the end of recovery")
    return server


@pytest.mark.parametrize("options", [["--format=plain"], ["--format=directory", "--jobs=2"]], ids=["plain", "parallel"])
def test_dump_and_restore(make_server, options):
    source, target = make_server(BUSY), make_server(extension=False)
    source.sql("CREATE TABLE posts (id tippy.key PRIMARY KEY DEFAULT tippy.next_key(), body text) USING tippy")
    source.sql("INSERT INTO posts (body) SELECT repeat('é', n) FROM generate_series(1, 100) n")
    dump = workspace().new_directory("dump") / "dump"
    load = Load(source, chores=["VACUUM stored", "SELECT tippy.compact()"])
    with load.running():
        load.advance(100)
        source.run("pg_dump", *options, f"--file={dump}")

    if dump.is_dir():
        target.run("pg_restore", "--jobs=2", "--exit-on-error", "--dbname=postgres", dump)
    else:
        target.psql(dump.read_text())
    check_tables(target)
    assert target.sql("TABLE posts ORDER BY id") == source.sql("TABLE posts ORDER BY id")
    assert target.value("INSERT INTO posts DEFAULT VALUES RETURNING id") > source.column("SELECT id FROM posts")[-1]


@pytest.mark.local_disk
@pytest.mark.parametrize("source", ["primary", "standby"])
def test_pg_basebackup_under_writes_and_compaction(make_server, source):
    primary = make_server(BUSY | {"wal_keep_size": "1GB"})
    load = Load(primary)
    server = primary if source == "primary" else make_standby(make_server, primary)
    backup = workspace().new_directory("backup")
    with load.running():
        load.advance(150)
        acknowledged = set(load.acknowledged)
        if source == "standby":
            wait_for_replay(primary, server)

        # The backup cannot end until its output is read.
        command = ["pg_basebackup", "--checkpoint=fast", "--format=tar", "--pgdata=-", "--wal-method=fetch"]
        with workspace().spawn(command, env=server.client_environment(), stdout=subprocess.PIPE) as stream:
            query = "SELECT count(*) FROM pg_stat_progress_basebackup WHERE backup_streamed > 0"
            wait_until(lambda: server.value(query), "the backup")
            server.sql("SELECT tippy.flush()")
            files = set(store_files(server, "*"))

            # A flush would remove what is obsolete.
            wait_until(lambda: stat(server, "obsolete_bytes") > 4e6, "files to be held back", timeout=240)
            server.sql("SELECT tippy.flush()")
            assert files <= set(store_files(server, "*"))
            assert workspace().spawn(["tar", "-x", "-C", backup], stdin=stream.stdout).wait() == 0
        assert stream.returncode == 0
    server.run("pg_verifybackup", "--no-parse-wal", backup)
    wait_until(lambda: stat(server, "obsolete_bytes") == 0, "the files to be let go")

    (backup / "standby.signal").unlink(missing_ok=True)
    check_copy(make_server(BUSY, data=backup), acknowledged)


@pytest.mark.parametrize("points_first", [pytest.param(True, marks=pytest.mark.slow), False])
def test_low_level_backup_that_copies_each_file_at_another_time(make_server, points_first):
    primary, restoring = archiving(make_server)
    backup = workspace().new_directory("backup")
    load = Load(primary)
    with load.running(), primary.connect() as session:
        load.advance(100)
        acknowledged = set(load.acknowledged)
        session.sql("SELECT pg_backup_start('test', fast => true)")

        # The list of files is out of date by the time that they are copied.
        parts = ["tippy/points", "tippy/leveldb"][:: 1 if points_first else -1]
        for part in parts:
            (backup / part).mkdir(parents=True)
            files = [file for file in (primary.directory / part).iterdir() if file.suffix != ".dbtmp"]
            load.advance(30)
            primary.sql("SELECT tippy.compact()")
            for file in files:
                if file.name != "pgsql_tmp":
                    shutil.copy(file, backup / part)
        with contextlib.suppress(shutil.Error):
            skipped = shutil.ignore_patterns("tippy", "postmaster.pid", "0000000?????????????????", "archive_status")
            shutil.copytree(primary.directory, backup, ignore=skipped, dirs_exist_ok=True)
        (backup / "backup_label").write_text(session.value("SELECT labelfile FROM pg_backup_stop()"))
        wait_until(lambda: stat(primary, "obsolete_bytes") == 0, "the files to be let go")
    check_copy(recover(make_server, backup, restoring), acknowledged)


@pytest.mark.local_disk
def test_files_are_let_go_when_a_backup_is_abandoned(make_server):
    server = make_server()
    server.sql("CREATE TABLE t USING tippy AS SELECT generate_series(1, 1000) AS id")
    with server.connect() as session:
        session.sql("DO $$ BEGIN PERFORM pg_backup_start('test', fast => true); END $$")
        server.sql("SELECT tippy.compact()")
        assert stat(server, "obsolete_bytes") > 0
    wait_until(lambda: stat(server, "obsolete_bytes") == 0, "the files to be let go")


def test_a_backup_outlasts_a_restart_of_the_worker(make_server):
    primary, restoring = archiving(make_server)
    backup = workspace().new_directory("backup")
    load = Load(primary)
    with primary.connect() as session:
        with load.running():
            load.advance(50)
            session.sql("SELECT pg_backup_start('test', fast => true)")
            primary.sql("SELECT pg_terminate_backend(worker_pid, 60000) FROM tippy.store_stats()")
            load.advance(50)
        with primary.frozen():
            shutil.copytree(primary.directory, backup, ignore=shutil.ignore_patterns("*.pid"), dirs_exist_ok=True)
        (backup / "backup_label").write_text(session.value("SELECT labelfile FROM pg_backup_stop()"))
    check_copy(recover(make_server, backup, restoring), load.acknowledged)


def test_an_incomplete_backup_refuses_to_start(make_server):
    primary = make_server()
    primary.sql("CREATE TABLE t USING tippy AS SELECT generate_series(1, 1000) AS id; SELECT tippy.compact()")
    too_early = base_backup(primary)
    primary.sql("INSERT INTO t SELECT -id FROM t")
    backup = base_backup(primary)

    for pattern in ("leveldb/*.ldb", "leveldb/*.log", "leveldb/MANIFEST-*"):
        copy = make_server(data=backup, start=False)

        # Any one of them may be newer than the backup's point, and so not needed.
        missing = list(copy.directory.glob(f"tippy/{pattern}"))
        assert missing
        for file in missing:
            file.unlink()
        with pytest.raises(ServerError, match="|".join(f'{file.name}" is missing' for file in missing)):
            copy.start()

    copy = make_server(data=backup, start=False)
    shutil.rmtree(copy.directory / "tippy")
    with pytest.raises(ServerError, match="holds no point as new as the start of the backup"):
        copy.start()
    shutil.copytree(too_early / "tippy", copy.directory / "tippy")
    workspace().give(copy.directory)
    with pytest.raises(ServerError, match="holds no point as new as the start of the backup"):
        copy.start()

    assert make_server(data=backup).sql("SELECT count(*), sum(id) FROM t") == [(2000, 0)]


def test_point_in_time_recovery(make_server):
    primary, restoring = archiving(make_server)
    load = Load(primary)
    with load.running():
        load.advance(50)
        backup = base_backup(primary, "--wal-method=none")
        load.advance(50)
    primary.sql("SELECT pg_create_restore_point('before the mistake')")
    contents = primary.sql(CONTENTS)
    primary.sql("DROP TABLE stored")
    primary.sql("SELECT tippy.compact()")
    last = primary.value("SELECT pg_walfile_name(pg_switch_wal())")
    wait_until(lambda: primary.value("SELECT last_archived_wal >= %s FROM pg_stat_archiver", [last]), "the archive")

    target = {"recovery_target_name": "before the mistake", "recovery_target_action": "promote"}
    restored = recover(make_server, backup, restoring | target)
    assert restored.sql(CONTENTS) == contents
    check_copy(restored, load.acknowledged)


def test_a_standby_is_read_while_it_follows_and_then_promoted(make_server):
    primary = make_server(BUSY | {"max_standby_streaming_delay": -1, "wal_keep_size": "1GB"})
    load = Load(primary)
    standby = make_standby(make_server, primary, start=False)
    faults = Faults(standby)
    standby.start()
    rng = random.Random(1)
    with load.running():
        for way in ("restartpoint and power", "worker", "stop", "power"):
            load.advance(40)
            check_tables(standby)
            if "restartpoint" in way:
                primary.sql("CHECKPOINT")
                wait_for_replay(primary, standby)
                standby.sql("CHECKPOINT")
            if "power" in way:
                faults.lose_power(rng)
            if way == "worker":
                standby.kill_process(stat(standby, "worker_pid"))
            else:
                standby.restart()
            check_tables(standby)

    # What the primary removes goes on the standby too.
    primary.sql("SELECT tippy.compact()")
    wait_for_replay(primary, standby)
    values = "SELECT * FROM tippy.stored_values('stored')"
    assert standby.sql(values) == primary.sql(values)

    primary.kill()
    standby.sql("SELECT pg_promote()")
    load.server = standby
    with load.running(crash=True):
        load.advance(40)
        faults.lose_power(rng)
    load.check(standby.start())


def test_a_restartpoint_leaves_nothing_to_the_wal(make_server):
    primary = make_server()
    standby = make_standby(make_server, primary, start=False)
    faults = Faults(standby)
    standby.start()
    primary.sql("CREATE TABLE t USING tippy AS SELECT generate_series(1, 1000) AS id")
    primary.sql("CHECKPOINT")
    wait_for_replay(primary, standby)
    standby.sql("CHECKPOINT")
    redo = "SELECT redo_lsn FROM pg_control_checkpoint()"
    assert standby.value(redo) == primary.value(redo)
    faults.lose_power(random.Random(1))
    assert standby.start().value("SELECT sum(id) FROM t") == 500500


def test_pg_rewind_makes_a_standby_of_the_old_primary(make_server):
    old = make_server(BUSY | {"wal_log_hints": True, "wal_keep_size": "1GB"})
    load = Load(old)
    new = make_standby(make_server, old)
    with load.running():
        load.advance(40)
    wait_for_replay(old, new)
    new.sql("SELECT pg_promote()")
    old.sql("UPDATE stored SET body = 'lost'")
    old.kill()

    load.server = new
    with load.running(), new.connect() as session:
        session.sql("SELECT pg_backup_start('rewind', fast => true)")
        load.advance(40)
        source = f"--source-server={new.conninfo}"
        rewind = ["pg_rewind", "--no-sync", "--write-recovery-conf", source, f"--target-pgdata={old.directory}"]
        workspace().run(*rewind, env=workspace().sanitizer_environment)
    wait_for_replay(new, old.start())
    load.check(old)
