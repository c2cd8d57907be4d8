import pytest


@pytest.fixture(scope="module")
def nodes(cluster):
    """The shared cluster, with whatever a module creates in schema public removed afterwards."""
    yield cluster
    tables = cluster["sg1"].column("SELECT quote_ident(tablename) FROM pg_tables WHERE schemaname = 'public'")
    if tables:
        cluster["sg1"].sql(f"DROP TABLE {', '.join(tables)} CASCADE")
