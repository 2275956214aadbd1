"""Loads the torch that the engine was built for, and refuses any other."""

import importlib
import warnings

from . import _torch_builds
from ._build import TORCH_VERSION

if misfit := _torch_builds.misfit(TORCH_VERSION, _torch_builds.find()):
    raise ImportError(misfit)
if caution := _torch_builds.caution(TORCH_VERSION):
    warnings.warn(caution, stacklevel=1)

# A wheel's libraries hold no path to libtorch, so it must be loaded before they are.
importlib.import_module("torch")
