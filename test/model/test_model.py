"""Spin finds no fault in the models of failover, and finds one as soon as any fence is removed."""

import re
import subprocess
from pathlib import Path

import pytest

MODELS = Path(__file__).parent

# The property that the search finds broken first, for each fence.
FENCES = {
    "failover": {
        "SET_SWAP": "one_history",
        "DISTRUST": "one_history",
        "CATCH_UP": "no_lost_write",
        "REVISION": "no_lost_write",
        "TRUST": "no_stale_read",
        "SEAL_SWAP": "one_history",
        "EPOCH": "copies_agree",
        "PEER_SEAL": "copies_agree",
        "LEASE": "no_stale_read",
        "LEASE_WAIT": "no_stale_read",
        "PROMOTION_SWAP": "one_history",
        "GATE": "no_undone_read",
        "COMMIT_TENURE": "one_history",
        "LEASE_TENURE": "no_stale_read",
        "GATE_TENURE": "no_undone_read",
    },
    "verdict": dict.fromkeys(
        [
            "PART_WAIT",
            "DECISION_WAIT",
            "VERDICT_WAIT",
            "GATE_TENURE",
            "RECORDED_END",
            "HOLDERS",
            "FINAL_END",
            "FORGET_WAIT",
        ],
        "all_or_nothing",
    ),
}


@pytest.fixture
def search(tmp_path):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True, check=True).stdout

    def report(model, definitions, optimization="-O0"):
        run("spin", *(f"-D{definition}" for definition in definitions), "-a", MODELS / f"{model}.pml")
        run("cc", optimization, "-w", "-DSAFETY", "-DNOREDUCE", "-DMEMLIM=2048", "-o", "pan", "pan.c")

        # A state with no way on is no fault: the bounds lead to such.
        return run("./pan", "-E", "-m100000", "-w22")

    return report


@pytest.mark.parametrize(
    ("model", "bounds"),
    [
        ("failover", "FOLLOWERS=2 WRITES=2 SEALS=2"),
        ("verdict", ""),
        pytest.param("failover", "FOLLOWERS=2 WRITES=3 SEALS=3", marks=pytest.mark.slow),
        pytest.param("failover", "FOLLOWERS=3 WRITES=1 SEALS=2", marks=pytest.mark.slow),
        pytest.param("failover", "FOLLOWERS=3 WRITES=2 SEALS=3 READS=0", marks=pytest.mark.slow),
    ],
)
def test_every_state_is_safe(search, model, bounds):
    report = search(model, bounds.split(), "-O1")
    print(report)
    assert "errors: 0" in report

    # Spin also counts no errors when it has run out of depth or memory.
    assert "Full statespace search" in report
    assert not re.search("Search not completed|depth too small|MEMLIM|out of memory", report)

    # A step that is never taken would make the search an empty one.
    unreached = set(re.findall(r'\.pml:\d+, state \d+, "(.*)"', report))
    assert unreached == {"-end-"} or "READS=0" in bounds


@pytest.mark.parametrize(("model", "fence"), [(model, fence) for model in FENCES for fence in FENCES[model]])
def test_each_fence_is_needed(search, model, fence):
    report = search(model, ["WRITES=1", f"WITHOUT={fence}"])
    assert re.findall(r"assertion violated (\w+)", report) == [FENCES[model][fence]]


@pytest.mark.parametrize("model", FENCES)
def test_no_fence_is_left_untried(model):
    text = (MODELS / f"{model}.pml").read_text()
    assert set(re.findall(r"(?:fenced|in_tenure)\(([A-Z_]+)\)", text)) == set(FENCES[model])
