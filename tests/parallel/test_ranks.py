"""The cases of the `*_cases` modules, on real processes."""

import json

import pytest

from tests.parallel.launch import CASES

pytestmark = [pytest.mark.slow, pytest.mark.no_gpu]


@pytest.fixture(scope="session")
def folder(launch_once, cpu_environment):
    return launch_once("ranks", "tests.parallel.launch", cpu_environment)


@pytest.mark.parametrize(("name", "ranks"), [(name, ranks) for name, (_, sizes) in CASES.items() for ranks in sizes])
def test_on_every_rank(folder, name, ranks):
    outcomes = [json.loads((folder / f"{ranks}-{rank}.json").read_text()) for rank in range(ranks)]
    faults = [outcome.get(name, f"it did not run, after {list(outcome)[-1]} failed") for outcome in outcomes]
    assert not any(faults), "\n".join(f"rank {rank}: {fault}" for rank, fault in enumerate(faults) if fault)
