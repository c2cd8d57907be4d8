"""What runs for the length of a "with" block."""

import abc
from typing import Self


class Service(abc.ABC):
    """As a context manager, it is started on entry and closed on exit, or if it fails to start."""

    @abc.abstractmethod
    def start(self) -> Self: ...

    @abc.abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *_: object) -> None:
        self.close()
