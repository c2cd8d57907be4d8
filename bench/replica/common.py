"""What the tables of this suite share."""

from harness.server import Settings

# Undoes what the harness changes for the sake of tests.
DURABLE: Settings = {"fsync": True, "shared_buffers": None}
NODE: Settings = {**DURABLE, "tippy.failover": None, "tippy.failure_timeout": None}

PAIR = {"singapore": ["sg1", "sg2"]}
