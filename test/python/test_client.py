"""What MongoDB cannot be the oracle for: connections, refusals, names, limits and the older calls."""

import contextlib
import gc
import os
import signal

import bson
import psycopg
import pytest
from psycopg.conninfo import conninfo_to_dict

import tippy.mongo
from harness import free_port, wait_until
from harness.processes import stopped_process
from tippy.mongo import CursorType, InsertOne, MongoClient, ReadPreference, UpdateOne, WriteConcern, errors
from tippy.mongo._connection import Connection

INCREMENT = {"$inc": {"n": 1}}
HARD_NAMES = [
    *("a b", "A", "a", "_a", 'a"; DROP TABLE a; --', "a'b\\", "%s $1 {x}", "$$", "$id_", "a.b", "..", "é\n\U0001f600"),
    *("select", "pg_class", "tippy", "information_schema", "x" * 63, "x" * 64, "x" * 300, "x" * 299 + "y", "é" * 40),
]


def backends(database, name):
    return database.column("SELECT pid FROM pg_stat_activity WHERE application_name = %s", [name])


@pytest.fixture
def statements(monkeypatch):
    """Grows by one for each round trip."""
    sent = []
    flush = Connection._flush
    monkeypatch.setattr(Connection, "_flush", lambda self: (sent.append(1), flush(self)))
    return sent


def test_the_ways_to_name_a_server(documents_db, things, name, monkeypatch):
    things.insert_one({"_id": 1})
    port = documents_db.port
    login = {"username": "postgres", "dbname": "documents"}
    clients = [
        MongoClient(f"postgresql://postgres@127.0.0.1:{port}/documents"),
        MongoClient("127.0.0.1", port, **login),
        MongoClient(("127.0.0.1", port), **login),
        MongoClient([f"127.0.0.1:{free_port()}", f"127.0.0.1:{port}"], **login),
        MongoClient(f"mongodb://postgres@127.0.0.1:{port}/{name}?retryWrites=true&w=majority&dbname=documents"),
    ]
    assert clients[-1].get_default_database().name == name
    for variable, value in documents_db.client_environment().items():
        monkeypatch.setenv(variable, value)
    for client in [*clients, MongoClient()]:
        with client:
            assert client[name].things.find_one() == {"_id": 1}
            assert client.address == ("127.0.0.1", port)
        with pytest.raises(errors.InvalidOperation, match="after close"):
            client[name].things.find_one()
    hyper = tippy.mongo.HyperDatabase("127.0.0.1", port)
    assert hyper.hyper.insert({"_id": "k"}) == "k"
    assert documents_db.value("SELECT doc FROM db.hyper") == {"_id": "k"}
    hyper.close()


def test_addresses_and_passwords_are_read_as_written():
    client = MongoClient("mongodb://a%40b:p%2F%20w@[::1]:5,other/x?tls=true")
    assert conninfo_to_dict(client._pool.configuration.conninfo) == {
        "host": "::1,other",
        "port": "5,",
        "user": "a@b",
        "password": "p/ w",
        "sslmode": "verify-full",
    }
    assert "p/ w" not in repr(client)


def test_a_failure_to_connect_names_its_cause(server, connect):
    with pytest.raises(errors.ServerSelectionTimeoutError, match="refused"):
        MongoClient("127.0.0.1", free_port(), serverSelectionTimeoutMS=50).admin.command("ping")
    with pytest.raises(errors.OperationFailure, match='"nowhere" does not exist'):
        connect(dbname="nowhere").db.c.find_one()
    with pytest.raises(errors.ConfigurationError, match="CREATE EXTENSION tippy"):
        connect(dbname="template1").db.c.find_one()


def test_a_database_in_another_encoding_is_refused(server, connect):
    server.sql("CREATE DATABASE bytes TEMPLATE template0 ENCODING 'SQL_ASCII'")
    try:
        server.database("bytes").sql("CREATE EXTENSION tippy")
        with pytest.raises(errors.ConfigurationError, match="SQL_ASCII; documents need UTF8"):
            connect(dbname="bytes").db.c.find_one()
    finally:
        server.drop_database("bytes")


@pytest.mark.parametrize(
    "options",
    [{"replicaSet": "a"}, {"w": 0}, {"w": 2}, {"readPreference": "secondary"}, {"event_listeners": []}, {"nope": 1}],
    ids=str,
)
def test_a_client_refuses_what_it_does_not_support(options):
    with pytest.raises(errors.ConfigurationError, match="tippy"):
        MongoClient(**options)


def test_calls_refuse_what_they_do_not_support(things):
    things.insert_one({"_id": 1})
    collation = {"locale": "fr"}
    for call in [
        lambda: things.find(collation=collation),
        lambda: things.find(cursor_type=CursorType.TAILABLE),
        lambda: things.find(return_key=True),
        lambda: things.find().hint("_id_"),
        lambda: things.find().allow_disk_use(False),
        lambda: things.find_one(sort=[("a", {"$meta": "textScore"})]),
        lambda: things.count_documents({}, hint="_id_"),
        lambda: things.distinct("a", collation=collation),
        lambda: things.aggregate([], let={"a": 1}),
        lambda: things.update_one({}, [{"$set": {"a": 1}}]),
        lambda: things.update_many({}, INCREMENT, collation=collation),
        lambda: things.delete_one({}, hint="_id_"),
        lambda: things.find_one_and_delete({}, collation=collation),
        lambda: things.bulk_write([InsertOne({}), UpdateOne({}, INCREMENT, collation=collation)]),
        lambda: things.create_index("a", expireAfterSeconds=0),
        lambda: things.create_index([("a", tippy.mongo.TEXT)]),
        lambda: things.create_index("$**"),
        lambda: things.remove({}, collation=collation),
        lambda: things.database.create_collection("capped", capped=True),
        lambda: things.database.client.start_session(snapshot=True),
    ]:
        with pytest.raises(errors.OperationFailure, match="tippy does not support") as caught:
            call()
        assert caught.value.code == 115
    assert list(things.find()) == [{"_id": 1}]
    assert list(things.index_information()) == ["_id_"]


def test_names_of_collections_and_databases_stay_names(client, name):
    for collections in ([client[name][hard] for hard in HARD_NAMES], [client[hard].c for hard in HARD_NAMES]):
        for collection in collections:
            assert collection.find_one() is None
            collection.insert_one({"_id": collection.full_name})
        for collection in collections:
            assert list(collection.find()) == [{"_id": collection.full_name}]
    assert client[name].list_collection_names() == sorted(HARD_NAMES)
    assert set(HARD_NAMES) <= set(client.list_database_names())
    client[name]["x" * 300].rename("y" * 300)
    assert client[name].list_collection_names(filter={"name": {"$regex": "^y"}}) == ["y" * 300]
    client.drop_database(name)
    assert client[name].list_collection_names() == []


def test_names_of_fields_and_indexes_stay_names(things):
    for field in ['a"; --', "a'b\\", "%s $1 {x}", "é\n", "x" * 300, "doc"]:
        things.create_index(field, unique=True, sparse=True, name=field)
        things.insert_many([{field: 2}, {field: 1}])
        with pytest.raises(errors.DuplicateKeyError):
            things.insert_one({field: 1})
        things.insert_one({field: [3, 4]})
        assert things.distinct(field) == [1, 2, 3, 4]
        assert things.find_one({field: {"$lt": 3}}, {"_id": 0, field: 1}, sort=[(field, 1)]) == {field: 1}
        stages = [
            {"$unwind": f"${field}"},
            {"$sort": {field: -1}},
            {"$group": {"_id": 0, field: {"$push": f"${field}"}}},
        ]
        assert list(things.aggregate(stages)) == [{"_id": 0, field: [4, 3, 2, 1]}]
        assert things.index_information()[field]["key"] == [(field, 1)]
        things.drop_index(field)


def test_other_tables_are_left_alone(client, documents_db, name):
    documents_db.sql(f"CREATE SCHEMA {name}; CREATE TABLE {name}.mine AS SELECT 1 AS n")
    with pytest.raises(errors.OperationFailure, match="is not a collection"):
        client[name].mine.drop()
    client[name].tagged.create_index("tags", unique=True)
    client[name].tagged.insert_one({"tags": [1, 2]})
    client.drop_database(name)
    assert documents_db.column("SELECT tablename FROM pg_tables WHERE schemaname = %s", [name]) == ["mine"]


@pytest.mark.parametrize("taken", ["notes", "mood"])
def test_writes_reach_only_collections(client, documents_db, name, taken):
    documents_db.sql(f"""
        CREATE SCHEMA {name};
        CREATE TABLE {name}.notes AS SELECT '\\x00'::bytea AS id, '{{"a": 1}}'::jsonb AS doc;
        CREATE TYPE {name}.mood AS ENUM ('calm')
    """)
    other = client[name][taken]
    for write in (
        lambda: other.insert_one({}),
        lambda: other.insert_many([{}, {}]),
        lambda: other.update_many({}, {"$set": {"a": 2}}),
        lambda: other.delete_many({}),
        lambda: client.start_session().with_transaction(lambda session: other.insert_one({}, session=session)),
    ):
        with pytest.raises(errors.OperationFailure, match="is not a collection"):
            write()
    assert documents_db.column(f"SELECT doc FROM {name}.notes") == [{"a": 1}]

    # That is also the name of an array type.
    client[name][f"_{taken}"].insert_one({})
    assert client[name][f"_{taken}"].count_documents({}) == 1


def test_a_role_needs_only_its_own_schema(connect, documents_db, name):
    documents_db.sql(f"CREATE ROLE {name} LOGIN; CREATE SCHEMA {name} AUTHORIZATION {name}")
    client = connect(user=name)
    client[name].c.create_index("a", unique=True)
    client[name].c.insert_one({"a": [1, 2]})
    assert client[name].c.count_documents({"a": 2}) == 1
    with pytest.raises(errors.OperationFailure, match="permission denied") as caught:
        client.not_mine.c.insert_one({})
    assert caught.value.code == 13


def test_the_limits_of_a_document(things):
    def nested(levels):
        document = {"a": 1}
        for _ in range(levels - 1):
            document = {"a": document}
        return document | {"_id": levels}

    things.insert_one(nested(200))
    assert things.find_one() == nested(200)
    for levels in (201, 100_000):
        with pytest.raises(errors.WriteError, match="200 levels"):
            things.insert_one(nested(levels))

    room = 32 * 2**20 - len(bson.encode({"_id": 1, "text": ""}))
    things.insert_one({"_id": 1, "text": "x" * room})
    assert things.find_one(1)["text"] == "x" * room
    with pytest.raises(errors.DocumentTooLarge):
        things.insert_one({"_id": 2, "text": "x" * (room + 1)})
    with pytest.raises(errors.WriteError, match="32 M"):
        things.update_one({"_id": 1}, INCREMENT)
    things.drop()


def test_the_older_calls(things):
    assert things.insert([{"_id": 1}, {"_id": 2}], w=1) == [1, 2]
    with pytest.raises(errors.DuplicateKeyError):
        things.insert([{"_id": 1}, {"_id": 3}], continue_on_error=True)
    assert things.save(new := {"a": 1}) == new["_id"]
    assert things.remove(new["_id"]) == {"n": 1, "ok": 1.0}
    assert [things.save({"_id": 1, "a": 1}), things.save({"_id": 4})] == [1, 4]
    assert things.update({}, INCREMENT) == {"n": 1, "nModified": 1, "ok": 1.0, "updatedExisting": True}
    assert things.update({}, INCREMENT, multi=True)["n"] == 4
    assert things.update({"_id": 2}, {"b": 1})["nModified"] == 1
    assert things.update({"_id": 5}, {"c": 1}, True)["upserted"] == 5
    assert things.remove({"n": 1}, multi=False)["n"] == 1
    assert list(things.find()) == [
        {"_id": 1, "a": 1, "n": 2},
        {"_id": 2, "b": 1},
        {"_id": 4, "n": 1},
        {"_id": 5, "c": 1},
    ]
    assert things.remove()["n"] == 4


def test_a_call_on_one_document_takes_one_round_trip(things, statements):
    calls = [
        lambda: things.insert_one({"_id": 1, "k": 1}),
        lambda: things.insert_one({"k": 2}),
        lambda: things.find_one(1),
        lambda: things.find({"k": 1}).to_list(),
        lambda: things.update_one({"_id": 1}, INCREMENT, upsert=True),
        lambda: things.update_one({"k": 1}, INCREMENT),
        lambda: things.find_one_and_update({"k": 1}, INCREMENT),
        lambda: things.save({"_id": 1}),
        lambda: things.delete_one({"k": 2}),
        lambda: things.delete_one({"_id": 1}),
    ]
    for _ in ("preparing", "prepared"):
        statements.clear()
        assert all(call() for call in calls)
    assert len(statements) == len(calls)


def test_filters_use_indexes(things, documents_db):
    things.insert_many({"_id": n, "a": n, "b": [n, -n], "c": n} for n in range(3000))
    things.create_index("a", unique=True)
    things.create_index("b")
    for _ in ("without statistics", "with them"):
        for filter in [{"a": 5}, {"a": {"$gt": 2990}}, {"b": -5}, {"b": {"$in": [1, 2]}, "c": 1}]:
            for limit in (0, 1):
                assert "$index_" in "".join(things.find(filter, limit=limit).explain()["queryPlanner"]), filter
        documents_db.sql(f"ANALYZE {things.table_name}")
    assert "Index Cond" in "".join(things.find({"_id": {"$lt": 5}}).explain()["queryPlanner"])


@pytest.fixture
def many(things):
    """More than the socket's buffers hold, so that a query cannot finish before it is read."""
    things.insert_many({"_id": n, "text": "x" * 100_000} for n in range(300))
    yield things
    things.drop()


def test_open_cursors_hold_up_nothing_of_their_client(many, connect, documents_db, name):
    things = connect(maxPoolSize=1, appname=name)[name].things
    things.create_index("a")
    first, second, third = (things.find(batch_size=2) for _ in range(3))
    assert [next(cursor)["_id"] for cursor in (first, second, third)] == [0, 0, 0]
    assert len(first._stream.rows) == 1
    things.delete_one({"_id": 299})
    del third
    gc.collect()
    wait_until(lambda: len(backends(documents_db, name)) == 3, "the forgotten cursor's connection to close")

    things.drop_index("a_1")
    assert [document["_id"] for document in first] == list(range(1, 300))
    next(second.rewind())
    things.drop()
    with pytest.raises(errors.OperationFailure, match="was dropped"):
        list(second)


def test_a_cursor_that_loses_its_connection_says_so(many, connect, documents_db, name):
    cursor = connect(appname=name)[name].things.find(batch_size=2)
    next(cursor)
    documents_db.sql("SELECT pg_terminate_backend(%s)", backends(documents_db, name))
    for _ in range(2):
        with pytest.raises(errors.AutoReconnect):
            list(cursor)


def test_a_wait_ends_at_its_deadline_and_changes_nothing(things, connect, documents_db, name):
    things.insert_one({"_id": 1})
    with documents_db.connect(autocommit=False) as holder:
        holder.sql(f"LOCK {things.table_name}")
        for call in [
            lambda: things.find_one_and_update({"_id": 1}, INCREMENT, maxTimeMS=100),
            lambda: things.find(max_time_ms=100).next(),
            lambda: tippy.mongo.timeout(0.1)(things.delete_many)({}),
        ]:
            with pytest.raises(errors.ExecutionTimeout):
                call()
        with pytest.raises(errors.PyMongoError) as caught:
            connect(timeoutMS=200)[name].things.insert_one({})
        assert caught.value.timeout
    assert list(things.find()) == [{"_id": 1}]


def test_an_answer_may_arrive_while_the_statement_is_still_being_sent(things, monkeypatch):
    flush = Connection._flush

    def flush_and_take_in_the_answer(connection):
        flush(connection)
        while connection._libpq.is_busy():
            connection._wait()

    monkeypatch.setattr(Connection, "_flush", flush_and_take_in_the_answer)
    with tippy.mongo.timeout(20):
        things.insert_one({"_id": 1})
        assert things.count_documents({}) == 1


def test_an_interrupt_cancels_the_statement(things, documents_db, monkeypatch, cleanup):
    def interrupt(_):
        wait_until(lambda: documents_db.value(waiting), "the update to wait")
        signal.raise_signal(signal.SIGINT)

    waiting = f"SELECT count(*) FROM pg_locks WHERE NOT granted AND relation = '{things.table_name}'::regclass"
    things.insert_one({"_id": 1})

    # A shell starts its background jobs with this signal ignored.
    cleanup.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
    with documents_db.connect(autocommit=False) as holder:
        holder.sql(f"LOCK {things.table_name}")
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Connection, "_wait", interrupt)
            things.update_one({}, INCREMENT)
        wait_until(lambda: not documents_db.value(waiting), "the update to end")
    assert list(things.find()) == [{"_id": 1}]


def test_a_silent_server_is_given_up(connect):
    def answers():
        with contextlib.suppress(errors.NetworkTimeout):
            return client.admin.command("ping")

    client = connect(socketTimeoutMS=1000)
    wait_until(answers, "an answer in time")
    [connection] = client._pool._idle
    with stopped_process(connection._libpq.backend_pid):
        assert not answers()
    assert connection.closed
    wait_until(answers, "an answer on a new connection")


def test_a_change_that_a_trigger_holds_back_is_not_tried_forever(things, connect, documents_db, name):
    things.insert_one({"_id": 1})
    documents_db.sql(f"""
        CREATE FUNCTION {name}.skip() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
        CREATE TRIGGER skip BEFORE UPDATE OR DELETE ON {things.table_name} FOR EACH ROW EXECUTE FUNCTION {name}.skip()
    """)
    hasty = connect(serverSelectionTimeoutMS=50, connectTimeoutMS=60000)[name].things
    for call in (lambda: hasty.update_one({"_id": 1}, INCREMENT), lambda: hasty.find_one_and_delete({})):
        with pytest.raises(errors.OperationFailure, match="a trigger or policy"):
            call()


def test_a_client_outlives_its_connections(connect, documents_db, name):
    def terminate():
        documents_db.sql("SELECT pg_terminate_backend(%s, 60000)", backends(documents_db, name))

    client = connect(appname=name, maxPoolSize=1)
    things = client[name].things
    things.insert_one({"_id": 1})
    terminate()
    things.insert_one({"_id": 2})
    for step in (lambda session: things.find_one(session=session), lambda session: session.commit_transaction()):
        with client.start_session() as session:
            session.start_transaction()
            things.delete_many({}, session=session)
            terminate()
            with pytest.raises(errors.PyMongoError) as caught:
                step(session)
            assert caught.value.has_error_label("TransientTransactionError")
    assert things.count_documents({}) == 2


def test_a_commit_that_was_cut_off_is_not_run_again(things, documents_db, name):
    things.insert_one({"_id": 1})
    documents_db.sql(f"""
        CREATE FUNCTION {name}.leave() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN PERFORM pg_terminate_backend(pg_backend_pid()), pg_sleep(60); END';
        CREATE CONSTRAINT TRIGGER leave AFTER UPDATE ON {things.table_name} INITIALLY DEFERRED
            FOR EACH ROW EXECUTE FUNCTION {name}.leave()
    """)
    with pytest.raises(errors.AutoReconnect):
        things.update_one({"_id": 1}, INCREMENT)
    attempts = []
    with things.database.client.start_session() as session:
        with pytest.raises(errors.ConnectionFailure) as caught:
            session.with_transaction(lambda s: attempts.append(things.update_one({"_id": 1}, INCREMENT, session=s)))
        assert caught.value.has_error_label("UnknownTransactionCommitResult")
        with pytest.raises(errors.OperationFailure, match="cannot be learned"):
            session.commit_transaction()
    assert len(attempts) == 1


def test_a_forgotten_transaction_gives_up_its_connection(connect, name):
    client = connect(maxPoolSize=1, waitQueueTimeoutMS=100)
    session = client.start_session()
    session.start_transaction()
    client[name].things.insert_one({}, session=session)
    with pytest.raises(errors.WaitQueueTimeoutError):
        client[name].things.find_one()
    del session
    assert client[name].things.find_one() is None


def test_a_transaction_that_meets_the_first_array_runs_again(things):
    things.create_index("k", unique=True)
    with things.database.client.start_session() as session:
        session.with_transaction(lambda s: things.insert_many([{"k": 1}, {"k": [2, 3]}], session=s))
    assert things.distinct("k") == [1, 2, 3]


def test_a_transaction_older_than_the_first_array_frees_its_keys(things):
    def delete(session):
        things.other.find_one(session=session)
        things.update_one({"_id": "array"}, {"$set": {"k": [2, 3]}}, upsert=True)
        things.delete_one({"k": 1}, session=session)

    things.create_index("k", unique=True)
    things.insert_one({"k": 1})
    with things.database.client.start_session() as session:
        session.with_transaction(delete)
    things.insert_one({"k": 1})
    assert things.count_documents({}) == 2


def test_truncation_frees_the_keys_of_arrays(things, documents_db):
    things.create_index("k", unique=True)
    things.insert_one({"k": [1, 2]})
    documents_db.sql(f"TRUNCATE {things.table_name}")
    things.insert_one({"k": 2})
    assert things.distinct("k") == [2]


def test_options_become_the_servers_settings(things, documents_db):
    things.database.create_collection("things")
    settings = "current_setting('tippy.read') || ' ' || current_setting('tippy.commit_timeout')"
    documents_db.sql(f"ALTER TABLE {things.table_name} ADD settings text DEFAULT {settings}")
    near = things.with_options(read_preference=ReadPreference.NEAREST, write_concern=WriteConcern(wtimeout=7000))
    for collection in (things, near, things):
        collection.insert_one({})
    near.insert_one({}, session=things.database.client.start_session())
    seen = documents_db.column(f"SELECT settings FROM {things.table_name} ORDER BY id")
    assert seen == ["latest 30s", "nearest 7s", "latest 30s", "latest 7s"]


def test_a_server_error_keeps_its_sqlstate(things, documents_db):
    things.insert_one({"age": 1})
    documents_db.sql(
        f"""ALTER TABLE {things.table_name} ADD CHECK (tippy.doc_match(doc, '{{"age": {{"$gte": 0}}}}'))"""
    )
    with pytest.raises(errors.WriteError) as caught:
        things.insert_one({"age": -1})
    assert (caught.value.code, caught.value.details["sqlstate"]) == (121, psycopg.errors.CheckViolation.sqlstate)


def test_a_full_server_is_waited_for(connect, documents_db, name):
    documents_db.sql(f"CREATE ROLE {name} LOGIN CONNECTION LIMIT 1")
    with documents_db.connect(user=name), pytest.raises(errors.ServerSelectionTimeoutError, match="too many"):
        connect(user=name, serverSelectionTimeoutMS=300, connectTimeoutMS=60000).admin.command("ping")
    assert connect(user=name).admin.command("ping") == {"ok": 1.0}


def test_a_forked_child_has_connections_of_its_own(things, client):
    things.insert_one({"_id": "parent"})
    [connection] = client._pool._idle
    if (child := os.fork()) == 0:
        try:
            things.insert_one({"_id": "child"})
            client.close()
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert things.distinct("_id") == ["child", "parent"]
    assert client._pool._idle == [connection]
