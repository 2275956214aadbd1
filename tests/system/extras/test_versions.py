"""The package's extras, the warning about other versions, and the tests' pins all agree."""

import importlib.metadata
import tomllib
import warnings

import pytest
from harness.programs import ROOT
from packaging.requirements import Requirement

from lockstep._extras import TESTED_VERSIONS, warn_if_untested

EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]


def warnings_of(library, monkeypatch, version):
    """Returns the warnings of two calls in a new process that has `version` of the library."""
    monkeypatch.setattr(importlib.metadata, "version", lambda _: version)
    warn_if_untested.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warn_if_untested(library)
        warn_if_untested(library)
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize("library", TESTED_VERSIONS)
def test_exactly_the_versions_outside_an_extra_are_warned_of_once(library, monkeypatch):
    (allowed,) = (r.specifier for r in map(Requirement, EXTRAS[library]) if r.name == library)
    installed = importlib.metadata.version(library)
    assert installed in allowed
    for version in [installed, *(f"{a}.{b}.1" for a in range(8) for b in range(40))]:
        messages = warnings_of(library, monkeypatch, version)
        assert len(messages) == (version not in allowed), version
        assert all(f"{library} {version}" in message for message in messages)
