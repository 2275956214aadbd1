"""The reference for tests/programs/counting_script.py."""

import functools

import pytest
from harness.snapshots import COUNTING, under_torchrun


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory):
    """Returns the file with the weights that the script reaches under torchrun."""

    @functools.cache
    def run(ranks, *arguments):
        folder = tmp_path_factory.mktemp("torchrun")
        under_torchrun(ranks, COUNTING, "theirs.pt", *arguments, cwd=folder)
        return folder / "theirs.pt"

    return run
