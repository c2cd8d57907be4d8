"""Measured figures, and the tables of them that are kept under build/bench."""

import dataclasses
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Self

from harness import REPOSITORY

RESULTS = REPOSITORY / "build/bench"


@dataclass(frozen=True)
class Target:
    bound: float
    is_floor: bool

    def admits(self, score: float) -> bool:
        return score >= self.bound if self.is_floor else score <= self.bound

    def __str__(self) -> str:
        return f"{'≥' if self.is_floor else '≤'} {self.bound:g}"


def at_least(bound: float) -> Target:
    return Target(bound, is_floor=True)


def at_most(bound: float) -> Target:
    return Target(bound, is_floor=False)


@dataclass(frozen=True)
class Figure:
    """One row of a table: what tippy and its peers measured for one piece of work, all in the same unit.

    The ratio is tippy's value over that of the peer "against", by default the
    first.  The target bounds the ratio, or tippy's value if there is no peer.
    With another "subject", the first value has that heading, and there is no ratio.
    """

    table: str
    work: str
    unit: str
    tippy: float
    peers: Mapping[str, float] = field(default_factory=dict)
    target: Target | None = None
    against: str | None = None
    subject: str = "tippy"

    @property
    def values(self) -> dict[str, float]:
        return {self.subject: self.tippy, **self.peers}

    @property
    def rival(self) -> str | None:
        return self.against or next(iter(self.peers), None) if self.subject == "tippy" else None

    @property
    def ratio(self) -> float | None:
        return None if self.rival is None else self.tippy / self.peers[self.rival]

    @property
    def met(self) -> bool | None:
        return None if self.target is None else self.target.admits(self.tippy if self.ratio is None else self.ratio)


@dataclass
class Table:
    """The figures of one run that name the same table, with the command and the machine that gave them."""

    name: str
    command: str
    machine: str
    figures: list[Figure] = field(default_factory=list)

    @property
    def headings(self) -> list[str]:
        return list(dict.fromkeys(name for figure in self.figures for name in figure.values))

    def save(self) -> None:
        RESULTS.mkdir(parents=True, exist_ok=True)
        (RESULTS / f"{self.name}.json").write_text(json.dumps(dataclasses.asdict(self), indent=1))

    @classmethod
    def saved(cls) -> Iterator[Self]:
        for path in sorted(RESULTS.glob("*.json")):
            table = json.loads(path.read_text())
            figures = [Figure(**f | {"target": f["target"] and Target(**f["target"])}) for f in table["figures"]]
            yield cls(**table | {"figures": figures})


def wanted(table: str) -> bool:
    """Whether to measure a table: "make bench ONLY='table ...'" leaves out the others."""
    only = os.environ.get("ONLY", "").split()
    return not only or table in only
