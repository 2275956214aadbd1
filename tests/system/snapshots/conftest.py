"""The reference for tests/programs/counting_script.py."""

import functools

import pytest
from harness.programs import program_path
from harness.snapshots import COUNTING, under_torchrun


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory):
    """Returns the file with the weights that the script reaches under torchrun."""

    @functools.cache
    def run(ranks, *arguments):
        folder = tmp_path_factory.mktemp("torchrun")
        python = program_path("python")
        under_torchrun(ranks, COUNTING, "theirs.pt", *arguments, cwd=folder, python=python)
        return folder / "theirs.pt"

    return run
