"""Settings that undo what the harness changes for the sake of tests."""

from harness.server import Settings

DURABLE: Settings = {"fsync": True, "shared_buffers": None}
FAILING_OVER: Settings = {"tippy.failover": None, "tippy.failure_timeout": None}
NODE: Settings = {**DURABLE, **FAILING_OVER}
