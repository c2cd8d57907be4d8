"""tippy-import."""

import datetime
import io
import subprocess
import sys
import tracemalloc

import pytest
from bson import Binary, Decimal128, Int64, ObjectId, json_util

from python.helpers import plain
from tippy.mongo import _export_file, importer

DOCUMENTS = [
    {"_id": 1, "at": datetime.datetime(2020, 1, 2, 3, 4, 5, 29000), "price": Decimal128("1.50"), "big": Int64(2**40)},
    {"_id": 2, "ratio": 2.0, "text": 'é\U0001f600 "}\n\u2028', "bytes": b"\0\1", "uuid": Binary(b"u" * 16, 4)},
    {"_id": 3, "old": datetime.datetime(1900, 1, 1), "deep": {"list": [True, None, -1.5e-7, float("-inf"), {}]}},
    {"_id": ObjectId("0123456789abcdef01234567")},
]
RELAXED = [json_util.dumps(document, ensure_ascii=False) for document in DOCUMENTS]
FORMS = {
    "lines": "\n".join(RELAXED) + "\n",
    "canonical": "\n".join(json_util.dumps(d, json_options=json_util.CANONICAL_JSON_OPTIONS) for d in DOCUMENTS),
    "pretty": "\n".join(json_util.dumps(document, indent="\t") for document in DOCUMENTS),
    "array": json_util.dumps(DOCUMENTS),
    "pretty array": json_util.dumps(DOCUMENTS, indent=2) + "\n",
    "saved on Windows": "\ufeff" + "\r\n\r\n".join(RELAXED) + "\r\n",
}


@pytest.fixture
def run(documents_db, name, tmp_path, capsys):
    def run(content, *options):
        path = tmp_path / "things.json"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        status = importer.main([str(path), "--uri", documents_db.conninfo, "--db", name, *options])
        return status, *capsys.readouterr()

    return run


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_documents(run, things, form):
    assert run(FORMS[form]) == (0, f"imported 4 documents into {things.full_name}\n", "")
    assert plain(things.find()) == plain(DOCUMENTS)
    assert things.count_documents({"_id": DOCUMENTS[-1]["_id"]}) == 1


@pytest.mark.parametrize("form", ["lines", "canonical", "pretty", "array", "pretty array"])
def test_a_chunk_may_end_anywhere(form, monkeypatch):
    def read():
        return list(_export_file.ExportFile(io.StringIO(FORMS[form])))

    whole = read()
    for size in range(1, len(FORMS[form])):
        monkeypatch.setattr(_export_file, "CHUNK", size)
        assert read() == whole


@pytest.mark.parametrize("content", ["", "\n", " [ ] "])
def test_a_file_may_be_empty(run, content):
    assert run(content)[1].startswith("imported 0 documents")


BAD_LINES = {
    b'{"a": }': "not valid JSON",
    b'{"a": 1': "not valid JSON",
    b'{"a": "unfinished': "not valid JSON",
    b'{"_id": ObjectId("0123456789abcdef01234567")}': "ObjectId",
    b"[1, 2]": "expected a document",
    b'{"$oid": "0123456789abcdef01234567"}': "expected a document",
    b'{"a": {"$oid": "short"}}': "not valid Extended JSON",
    b'{"a": {"$date": "yesterday"}}': "not valid Extended JSON",
    b'{"a": {"$numberDecimal": "one"}}': "not valid Extended JSON",
    b'{"a": {"$binary": {}}}': "not valid Extended JSON",
    b'{"a": 1, "a": 2}': "appears twice",
    b'{"a": 99999999999999999999}': "64 bits",
    b'{"a": -1e400}': "too large for a double",
    b'{"a": "caf\xe9"}': "UTF-8",
    b'{"caf\xe9": 1}': "UTF-8",
    b'{"a\\u0000": 1}': "NULL",
    b'{"_id": [1]}': "_id",
    b'{"_id": "there"}': "dup key: {'_id': 'there'}",
    b'{"_id": 2}': "dup key: {'_id': 2}",
    b'{"a":' * 201 + b"1" + b"}" * 201: "200 levels",
    b'{"a":' * 9000 + b"1" + b"}" * 9000: "200 levels",
}


def test_a_bad_line_is_reported_and_nothing_is_loaded(run, things, monkeypatch):
    monkeypatch.setattr(importer, "BATCH_DOCUMENTS", 4)
    things.insert_one({"_id": "there"})
    good = [b'{"_id": %d}' % n for n in range(9)]
    for line, cause in BAD_LINES.items():
        status, out, err = run(b"\n".join([*good[:6], b"", line, *good[6:]]), "--quiet")
        assert (status, out) == (1, "")
        assert "things.json: line 8: " in err and cause in err and "nothing was imported" in err, line[:50]
        assert list(things.find()) == [{"_id": "there"}]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'[{"_id": 1}, {"_id": 2}, {"_id": 1}]', "line 1, document 3: E11000"),
        (b'[\n{"a": 1},\n{"a":\n?}\n]', "line 3, document 2: not valid JSON: expecting value at '?}' on line 4"),
        (b'[{"a": 1}\n{"a": 2}]', "line 2, document 1: expected ',' or ']'"),
        (b'[{"a": 1}', "the file ends before its array does"),
        (b'[{"a": 1},]', "document 2: expected a document"),
        (b'[{"a": 1}]\n[]', "line 2: there is more after the array"),
        ('{"a": 1}'.encode("utf-16"), "UTF-16"),
        (b"\x1f\x8b\x08", "compressed"),
    ],
)
def test_a_bad_file_is_reported(run, things, content, message):
    status, _, err = run(content)
    assert status == 1 and message in err
    assert things.find_one() is None


def test_replacing_is_all_or_nothing(run, things):
    things.insert_one({"_id": "old"})
    assert run('{"_id": 1} {', "--replace")[0] == 1
    assert things.distinct("_id") == ["old"]
    assert run('{"_id": 1}', "--replace")[0] == 0
    assert things.distinct("_id") == [1]


@pytest.mark.parametrize("form", ["lines", "array"])
def test_a_large_file_shows_progress_and_is_not_held_in_memory(things, documents_db, name, tmp_path, capsys, form):
    document = '{"text": "%s"}' % ("x" * 100_000)
    path = tmp_path / "things.json"
    path.write_text("\n".join([document] * 600) if form == "lines" else f"[{','.join([document] * 600)}]")
    tracemalloc.start()
    status = importer.main([str(path), "--uri", documents_db.conninfo, "--db", name])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert status == 0 and "42 documents (" in capsys.readouterr().err
    assert peak < path.stat().st_size / 3
    assert things.count_documents({}) == 600
    things.drop()


def test_standard_input(things, documents_db, name):
    command = [sys.executable, "-m", "tippy.mongo.importer", "--uri", documents_db.conninfo, "-d", name, "-c", "things"]
    subprocess.run([*command, "-"], input=FORMS["array"].encode(), check=True)
    assert things.count_documents({}) == 4
