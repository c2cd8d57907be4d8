"""Clients that race: threads on one server, and one on each node of two regions."""

import pytest

from python.helpers import together
from tippy.mongo import ReturnDocument, errors

INCREMENT = {"$inc": {"n": 1}}


@pytest.fixture(params=["one server", "two regions"])
def rivals(request, connect, name):
    """One collection, as each of four threads has it.  Two of them share a client."""
    if request.param == "one server":
        clients = [connect() for _ in range(3)]
    else:
        clients = [connect(node) for node in request.getfixturevalue("regions")]
    return [client[name].things for client in [*clients, clients[-1]]]


def test_a_collection_appears_once(rivals):
    for collection in ("first", "x" * 100):
        together(lambda c, collection=collection: c.database[collection].insert_one({}), rivals)
        assert [c.database[collection].count_documents({}) for c in rivals] == [4] * 4
    assert rivals[2].database.list_collection_names() == ["first", "x" * 100]
    together(lambda c: c.database.first.drop(), rivals)
    assert rivals[0].database.list_collection_names() == ["x" * 100]


def test_nodes_take_turns_to_create_a_database(regions, connect, name):
    positions = {node: node.log_position() for node in regions}
    together(lambda client: client[name].things.insert_one({}), map(connect, regions))
    assert not any("pg_namespace" in node.log(position) for node, position in positions.items())


def test_an_index_appears_once(rivals):
    assert together(lambda c: c.create_index("k", unique=True), rivals) == ["k_1"] * 4
    assert [list(c.index_information()) for c in rivals] == [["_id_", "k_1"]] * 4


def test_upserts_of_one_id_lose_no_update(rivals):
    def work(c):
        return [c.update_one({"_id": n // 2}, INCREMENT, upsert=True) for n in range(12)]

    results = [result for results in together(work, rivals) for result in results]
    assert list(rivals[0].find()) == [{"_id": n, "n": 8} for n in range(6)]
    assert sorted(result.upserted_id for result in results if result.did_upsert) == list(range(6))
    assert sum(result.modified_count for result in results) == 42


@pytest.mark.parametrize("arrays", [False, True])
def test_upserts_of_one_unique_key_lose_no_update(rivals, arrays):
    rivals[0].create_index("k", unique=True)
    if arrays:
        rivals[0].insert_one({"k": ["a", "b"]})
    together(lambda c: [c.update_one({"k": k}, INCREMENT, upsert=True) for k in range(2)], rivals)
    assert list(rivals[0].find({"k": {"$gte": 0}}, {"_id": 0}).sort("k")) == [{"k": k, "n": 4} for k in range(2)]


def test_one_insert_of_an_id_wins(rivals):
    def insert(c):
        try:
            return c.insert_one({"_id": "prize"}).acknowledged
        except errors.DuplicateKeyError as error:
            assert error.details["keyValue"] == {"_id": "prize"}
            return False

    assert sum(together(insert, rivals)) == rivals[0].count_documents({}) == 1


@pytest.mark.parametrize("filter", [{"_id": 1}, {"kind": "counter"}], ids=["by _id", "by a field"])
def test_a_counter_gives_each_number_once(rivals, filter):
    def draw(c):
        before = [c.find_one_and_update(filter, INCREMENT)["n"] + 1 for _ in range(3)]
        return before + [c.find_one_and_update(filter, INCREMENT, return_document=ReturnDocument.AFTER)["n"]]

    rivals[0].insert_one({"_id": 1, "kind": "counter", "n": 0})
    assert sorted(n for drawn in together(draw, rivals) for n in drawn) == list(range(1, 17))


@pytest.mark.parametrize("call", ["update", "delete"])
def test_each_job_is_taken_once(rivals, call):
    def take(c):
        if call == "delete":
            return c.find_one_and_delete({"state": "new"}, sort=[("rank", -1)])
        return c.find_one_and_update({"state": "new"}, {"$set": {"state": "taken"}}, sort=[("rank", -1)])

    for n in range(12):
        rivals[n % 4].insert_one({"_id": n, "rank": n, "state": "new"})
    taken = together(lambda c: [take(c)["_id"] for _ in range(3)], rivals)
    assert sorted(n for numbers in taken for n in numbers) == list(range(12))
    assert all(numbers == sorted(numbers, reverse=True) for numbers in taken)
    assert take(rivals[0]) is None


def test_the_first_in_an_order_is_first_when_it_is_changed(rivals):
    def lease(c):
        return c.find_one_and_update({}, INCREMENT, sort=[("n", 1)])["n"]

    rivals[0].insert_many({"_id": n, "n": 0} for n in range(4))
    assert [together(lease, rivals) for _ in range(2)] == [[0] * 4, [1] * 4]


def test_a_conditional_update_has_one_winner(rivals):
    rivals[0].insert_one({"_id": 1, "version": 0})
    for version, filter in enumerate([{"_id": 1}, {}]):
        change = ({**filter, "version": version}, {"$inc": {"version": 1}})
        assert sum(together(lambda c, change=change: c.update_one(*change).matched_count, rivals)) == 1
    assert sum(together(lambda c: c.update_many({"version": 2}, {"$set": {"version": 3}}).matched_count, rivals)) == 1


def test_transfers_keep_their_total(rivals):
    def transfers(number):
        c = rivals[number]

        def transfer(session):
            balances = {account["_id"]: account["n"] for account in c.find(session=session)}
            assert sum(balances.values()) == 400
            for account, amount in [(number, -number), ((number + 1) % 4, number)]:
                c.update_one({"_id": account}, {"$set": {"n": balances[account] + amount}}, session=session)
            c.log.insert_one({}, session=session)

        with c.database.client.start_session() as session:
            for _ in range(2):
                session.with_transaction(transfer)

    for number, c in enumerate(rivals):
        c.insert_one({"_id": number, "n": 100})
    together(transfers, range(4))
    assert [account["n"] for account in rivals[0].find()] == [106, 98, 98, 98]
    assert rivals[0].log.count_documents({}) == 8


def test_what_crosses_regions(regions, connect, name):
    near, far = (connect(regions[node], maxPoolSize=1)[name].things for node in ("sg1", "va1"))
    near.insert_one({"_id": "near"})
    far.insert_one({"_id": "far"})
    regions.wait_for_replication()

    def round_trips(call):
        def so_far():
            return int(connection.script("SELECT tippy.round_trips()", None).get_value(0, 0))

        [connection] = near.database.client._pool._idle
        call()
        before = so_far()
        call()
        return so_far() - before

    assert round_trips(lambda: near.insert_one({})) == 0
    assert round_trips(lambda: near.insert_many([{}, {}])) == 0
    assert round_trips(lambda: near.find_one("near")) == 0
    assert round_trips(lambda: near.update_one({"_id": "near"}, INCREMENT)) == 0
    assert round_trips(lambda: near.find_one("far")) == 1
    assert round_trips(lambda: near.update_one({"_id": "far"}, INCREMENT)) == 1
