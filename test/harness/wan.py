"""A slow link between regions, made of TCP relays on loopback, so that it needs no root."""

import asyncio
import contextlib
import functools
import select
import selectors
import threading
from collections.abc import Callable, Coroutine, Iterable
from typing import Any

CHUNK_SIZE = 64 * 1024
CHUNKS_IN_FLIGHT = 64

# From one named end to another.
Direction = tuple[str, str]

# The seconds that one way takes at present.
Delay = Callable[[], float]


class _PunctualSelector(selectors.EpollSelector):
    """epoll rounds its timeout up to a millisecond, which would lengthen the link by as much each way."""

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout:
            select.select([self], [], [], timeout)
            timeout = 0
        return super().select(timeout)


class Wan:
    """Whatever passes through a relay takes half the round trip each way, and connecting takes a whole one."""

    def __init__(self, round_trip_ms: float) -> None:
        self.round_trip_ms = round_trip_ms
        self._loop = asyncio.SelectorEventLoop(_PunctualSelector())
        self._intact: dict[Direction, asyncio.Event] = {}
        self._listeners: list[asyncio.AbstractServer] = []
        self._connections: set[asyncio.Task[Any] | None] = set()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def _call(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def relay(
        self, address: str, port: int, ends: Direction = ("near", "far"), round_trip_ms: float | None = None
    ) -> None:
        """Make the port of 127.0.0.1 reachable, slowly, as the same port of another loopback address."""
        for direction in (ends, ends[::-1]):
            self._loop.call_soon_threadsafe(self._intact.setdefault(direction, asyncio.Event()).set)

        def delay() -> float:
            return (self.round_trip_ms if round_trip_ms is None else round_trip_ms) / 2000

        listen = asyncio.start_server(functools.partial(self._serve, port, ends, delay), address, port)
        self._listeners.append(self._call(listen))

    def cut(self, directions: Iterable[Direction] | None = None) -> None:
        """Let nothing through, as when a cable is pulled: connections stay open, and go on after restore()."""
        for direction in self._intact if directions is None else directions:
            self._loop.call_soon_threadsafe(self._intact[direction].clear)

    def restore(self) -> None:
        for intact in self._intact.values():
            self._loop.call_soon_threadsafe(intact.set)

    def close(self) -> None:
        async def shut_down() -> None:
            for listener in self._listeners:
                listener.close()
            while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)

        if not self._loop.is_closed():
            self._call(shut_down())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    async def _serve(
        self, port: int, ends: Direction, delay: Delay, near_in: asyncio.StreamReader, near_out: asyncio.StreamWriter
    ) -> None:
        there, back = self._intact[ends], self._intact[ends[::-1]]

        # The loop keeps only weak references to its tasks.
        self._connections.add(asyncio.current_task())
        with contextlib.suppress(OSError, asyncio.CancelledError), contextlib.closing(near_out):
            await asyncio.sleep(2 * delay())
            await there.wait()
            await back.wait()
            far_in, far_out = await asyncio.open_connection("127.0.0.1", port)
            with contextlib.closing(far_out):
                await asyncio.gather(
                    self._carry(near_in, far_out, delay, there), self._carry(far_in, near_out, delay, back)
                )
        self._connections.discard(asyncio.current_task())

    async def _carry(
        self, source: asyncio.StreamReader, target: asyncio.StreamWriter, delay: Delay, intact: asyncio.Event
    ) -> None:
        """Carry one direction until it ends.  The queue is the window: when it is full, the sender waits."""
        in_flight: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue(CHUNKS_IN_FLIGHT)

        async def take() -> None:
            chunk = None
            while chunk != b"":
                try:
                    chunk = await source.read(CHUNK_SIZE)
                except OSError:
                    chunk = b""
                await in_flight.put((self._loop.time() + delay(), chunk))

        with contextlib.suppress(OSError):
            taking = asyncio.create_task(take())
            try:
                while True:
                    due, chunk = await in_flight.get()
                    await asyncio.sleep(due - self._loop.time())
                    await intact.wait()
                    if not chunk:
                        target.write_eof()
                        return
                    target.write(chunk)
                    await target.drain()
            finally:
                taking.cancel()
