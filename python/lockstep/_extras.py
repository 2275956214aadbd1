"""The optional libraries, and the versions of each that Lockstep is tested with."""

import functools
import importlib.metadata
import re
import warnings

# These are each library's oldest and newest tested release series. The extras in pyproject.toml
# give the same ranges.
TESTED_VERSIONS = {
    "transformers": ((5, 3), (5, 27)),
    "datasets": ((5, 1), (5, 2)),
    "webdataset": ((1, 0), (1, 0)),
    "torchmetrics": ((1, 9), (1, 9)),
    "tensorboard": ((2, 22), (2, 22)),
    "mlflow-skinny": ((3, 19), (3, 19)),
    "wandb": ((0, 32), (0, 32)),
}


@functools.cache
def warn_if_untested(library: str) -> None:
    """Warns, once in a process, if the installed `library` is outside its tested versions."""
    try:
        version = importlib.metadata.version(library)
    except importlib.metadata.PackageNotFoundError:
        version = "of an unknown version"  # It was imported from a source tree.
    oldest, newest = TESTED_VERSIONS[library]
    if not oldest <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= newest:
        tested = " to ".join(f"{major}.{minor}" for major, minor in sorted({oldest, newest}))
        warnings.warn(
            f"Lockstep is tested with {library} {tested}, but this is {library} {version}; "
            "if anything goes wrong, install a tested version",
            stacklevel=2,
        )
