import pytest

from view.helpers import JOIN, assert_equal, create_view


@pytest.fixture
def joined(db):
    db.sql(
        """CREATE TABLE a USING tippy AS SELECT n, 0 AS spare FROM generate_series(1, 500) n;
           CREATE TABLE b USING tippy AS SELECT n, 'b' || n AS label FROM generate_series(1, 500) n"""
    )
    create_view(db, "joined", JOIN["joined"])
    assert_equal(db, JOIN)
    return db
