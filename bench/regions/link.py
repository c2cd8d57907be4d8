"""The link with no database behind it, to show what its relays add."""

import contextlib
import socket
import statistics
import threading

from harness import free_port
from harness.wan import Wan

from .system import ADDRESSES, ROUND_TRIP_MS, VIRGINIA
from .workload import timed


def fetch_ms(size: int, tries: int) -> float:
    """The median time to ask the other region for so many bytes."""
    port = free_port()
    with socket.create_server(("127.0.0.1", port)) as listener, contextlib.closing(Wan(ROUND_TRIP_MS)) as wan:
        wan.relay(ADDRESSES[VIRGINIA], port)
        with socket.create_connection((ADDRESSES[VIRGINIA], port)) as near, listener.accept()[0] as far:
            far.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            body = bytes(size)

            def answer() -> None:
                for _ in range(tries):
                    far.recv(1)
                    far.sendall(body)

            def ask() -> None:
                near.sendall(b"?")
                near.recv(size, socket.MSG_WAITALL)

            threading.Thread(target=answer, daemon=True).start()
            return statistics.median(timed(ask) for _ in range(tries))
