"""Some of the storage tests, on a memory node over TCP.  "make test-memnode" runs them all."""

import pytest

from harness import ServerOnMemoryNode
from store.conftest import faults  # noqa: F401
from store.test_backups import test_point_in_time_recovery  # noqa: F401
from store.test_clock import test_keys_rise_although_the_wall_clock_is_set_back  # noqa: F401
from store.test_crashes import (  # noqa: F401
    test_a_checkpoint_leaves_nothing_to_the_wal,
    test_a_checkpoint_waits_for_leveldb,
    test_crashes_under_load,
)
from store.test_damage import test_a_full_disk_refuses_writes_until_there_is_room  # noqa: F401
from store.test_values import store, test_random_operations_across_restarts_and_crashes  # noqa: F401


@pytest.fixture
def server_type():
    return ServerOnMemoryNode
