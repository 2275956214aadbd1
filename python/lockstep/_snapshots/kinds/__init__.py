"""Chooses the kind of each class. A kind is what `base` describes.

objects     instances of Python classes, containers, and scopes
code        functions, classes and modules, which can hold state too
tensors     tensors, arrays and their memory
parallel    DDP, FSDP2 and DTensor
iterators   loops, generators and other iterators
libraries   tables, progress bars, files in memory and the like
foreign     objects of C extensions, and what is of no concern
"""

import collections
import ctypes
import functools
import io
import queue
import random
import sys
import threading
import types
import weakref
from typing import Any

import numpy as np
import torch
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ..loops import Cycle, Loop
from ..randomness import GENERATOR_TYPES
from ..scopes import Scope
from . import code, foreign, iterators, libraries, objects, parallel, tensors
from .base import UNCONCERNED_MODULES, Kind, builtin_base

# These built-in classes hold no state of a training run.
_STATELESS: tuple[type[Any], ...] = (
    BaseException,
    types.TracebackType,
    types.FrameType,
    types.CodeType,
    np.dtype,
)
_STATELESS += weakref.ProxyTypes
_STATELESS_NAMES = {"object", "property", "staticmethod", "classmethod", "mappingproxy", "ellipsis"}
_STATELESS_NAMES |= {
    "dict_keys",
    "dict_values",
    "dict_items",
    "odict_keys",
    "odict_values",
    "finfo",
}
_STATELESS_NAMES |= {"odict_items", "PyCapsule", "SystemRandom", "Stream", "Event", "_tuplegetter"}

_BY_BASE: dict[type[Any], type[Kind]] = {
    object: objects.Instance,
    types.SimpleNamespace: objects.Instance,
    threading.local: objects.Instance,
    dict: objects.Mapping,
    collections.OrderedDict: objects.Mapping,
    collections.defaultdict: objects.Mapping,
    list: objects.Sequence,
    collections.deque: objects.Sequence,
    tuple: objects.Tuple,
    set: objects.Set,
    frozenset: objects.Set,
    functools.partial: code.Partial,
    types.FunctionType: code.Function,
    types.CellType: code.Cell,
    types.GeneratorType: iterators.Generator,
    type(functools.cache(len)): code.Cache,
}


def _choose(cls: type[Any]) -> type[Kind]:
    def is_a(module: str, name: str) -> bool:
        return issubclass(cls, getattr(sys.modules.get(module), name, ()))

    base = builtin_base(cls)
    if issubclass(cls, Scope):
        return objects.Variables
    if cls is Loop:
        return iterators.RunningLoop
    if is_a("torch.distributed.tensor", "DTensor"):
        return parallel.Distributed
    if issubclass(cls, torch.Tensor):
        return tensors.TensorKind
    if issubclass(cls, torch.UntypedStorage):
        return tensors.Storage
    if issubclass(cls, np.ndarray):
        return tensors.Array
    if issubclass(cls, torch.nn.parallel.DistributedDataParallel):
        return parallel.DataParallel
    if issubclass(cls, torch.nn.Module):
        return parallel.Model
    if issubclass(cls, torch.optim.Optimizer):
        return objects.Optimizer
    if issubclass(cls, _BaseDataLoaderIter):
        return iterators.LoaderIterator
    if issubclass(cls, type):
        return code.Class
    if issubclass(cls, types.ModuleType):
        return code.Module
    if cls.__name__ in _STATELESS_NAMES or issubclass(cls, _STATELESS) or is_a("_csv", "Writer"):
        return foreign.Unconcerned
    if issubclass(cls, GENERATOR_TYPES) and not issubclass(cls, random.SystemRandom):
        return foreign.RandomGenerator
    if issubclass(cls, io.BytesIO | io.StringIO):
        return libraries.MemoryFile
    if issubclass(cls, weakref.WeakKeyDictionary | weakref.WeakValueDictionary):
        return libraries.WeakMapping
    if is_a("lightning.pytorch.strategies", "Strategy") or is_a(
        "pytorch_lightning.strategies", "Strategy"
    ):
        return libraries.Strategy
    if is_a("tqdm.std", "tqdm"):
        return libraries.ProgressBar
    if is_a("pandas", "DataFrame") or is_a("pandas", "Series"):
        return libraries.Table
    if is_a("multiprocessing.sharedctypes", "SynchronizedBase"):
        return objects.Instance
    if issubclass(cls, io.IOBase):
        return foreign.File
    if issubclass(cls, queue.Queue | queue.SimpleQueue | ctypes.CDLL):
        return foreign.Unreachable
    if cls in iterators.BUILTIN_ITERATORS:
        return iterators.Builtin
    if hasattr(cls, "__next__") and (base not in _BY_BASE or issubclass(cls, threading.Thread)):
        return iterators.Replayed
    if cls in (types.SimpleNamespace, threading.local, Cycle) or is_a("argparse", "Namespace"):
        return objects.Instance
    if UNCONCERNED_MODULES.fullmatch(str(cls.__module__)) or issubclass(cls, threading.Thread):
        return foreign.Unconcerned
    if base in _BY_BASE:
        return _BY_BASE[base]
    return code.Builtin if _is_builtin_routine(cls) else foreign.Opaque


def _is_builtin_routine(cls: type[Any]) -> bool:
    return cls.__name__.endswith(
        ("function", "method", "descriptor", "wrapper", "ufunc", "Dispatcher")
    )


_by_class: dict[type[Any], Kind] = {}


def of(cls: type[Any]) -> Kind:
    if (kind := _by_class.get(cls)) is None:
        kind = _by_class[cls] = named(_choose(cls).name)
    return kind


def _descendants(cls: type[Kind]) -> list[type[Kind]]:
    return [found for child in cls.__subclasses__() for found in (child, *_descendants(child))]


_BY_NAME = {kind.name: kind() for kind in _descendants(Kind) if "name" in vars(kind)}


def named(name: str) -> Kind:
    return _BY_NAME[name]
