"""Defines a kind: how the objects of some classes go into a record, and how they come back."""

from __future__ import annotations

import enum
import re
import types
from typing import TYPE_CHECKING, Any, ClassVar

from ..record import Live, Node, Value
from ..values import Lost, name_of

if TYPE_CHECKING:
    from ..capture import Capture
    from ..restore import Restore

# This stands where there is no object, or none that matters.
ABSENT: Any = object()

# The objects of these modules log, draw or communicate. A restarted script makes its own.
UNCONCERNED_MODULES = re.compile(
    r"(_?(abc|asyncio|contextvars|socket|thread|weakref)|argparse|boto3|botocore|clearml|comet_ml"
    r"|concurrent|contextlib|fsspec|importlib|_frozen_importlib(_external)?|inspect|logging|loguru"
    r"|matplotlib|mlflow|multiprocessing|neptune|omegaconf|os|PIL|posix|psutil|re|rich|signal"
    r"|subprocess|tempfile|tensorboardX?|threading|tqdm|types|typing|typing_extensions|wandb"
    r"|warnings|weakref|_weakrefset|__future__|_?lockstep"
    r"|(lightning\.\w+|pytorch_lightning|lightning_fabric)\.(callbacks\.progress|loggers|profilers)"
    r"|torch\.(_C|_dynamo|_inductor|_ops|autograd|backends|cuda\.(streams|graphs)|fx|profiler"
    r"|utils\.(_contextlib|tensorboard)|distributed\.(_composable\w*|checkpoint|device_mesh"
    r"|distributed_c10d|elastic|fsdp|rpc|tensor)))(\..*)?"
)

# These flags make up a *context*, which says through what an object was reached.
LIBRARY, DATASET, OPTIMIZER = 1, 2, 4
# These are flags of a class in CPython.
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


class Depth(enum.IntEnum):
    """A depth says how much a capture holds, from the least to the most."""

    # This is for a sampler or a dataset, at each pass or batch: nothing large.
    SHALLOW = enum.auto()
    # This is for the top of an epoch: all variables, but not the models.
    LIGHT = enum.auto()
    # This has all objects, but only checksums of their tensors.
    BASELINE = enum.auto()
    FULL = enum.auto()


class Aim(enum.Enum):
    """An aim says how much a restore has to achieve."""

    EXACT = enum.auto()
    # What cannot be had stays as it is, and so do all iterators but those of the running loops.
    LOOPS = enum.auto()
    # This is the same, but for all iterators.
    OBJECTS = enum.auto()
    # The record is of these very objects or of their copies, so their memory is written over too.
    REWIND = enum.auto()


def builtin_base(cls: Live) -> Live:
    """Returns the nearest ancestor that is not written in Python."""
    for base in cls.__mro__:
        in_python = base.__flags__ & _HEAP_TYPE and not base.__flags__ & _IMMUTABLE_TYPE
        constructor = vars(base).get("__new__")
        if base.__qualname__ != "Generic" and (
            not in_python or isinstance(constructor, types.BuiltinFunctionType)
        ):
            return base
    return object


def item_key(key: Value, index: int) -> str:
    """Names an item of a mapping, in a way that means the same in two processes."""
    return f"[{key}]" if type(key) is str else f"#{index}"


class Kind:
    """By default an object has no children, and cannot be made. `meta` begins with its class."""

    name: ClassVar[str]
    has_children: ClassVar[bool] = True
    # An object from the baseline may stand in for one that the script had put in its place.
    reuses_originals: ClassVar[bool] = False

    def is_late(self, live: Live) -> bool:
        """Returns whether the object's capture waits until all ways to it are known."""
        return not self.has_children

    def fields(self, live: Live) -> dict[str, Live]:
        return {}

    def node(self, live: Live, origin: int | None, capture: Capture, *meta: Value) -> Node:
        encode = capture.encode
        fields = {name: encode(value) for name, value in self.fields(live).items()}
        return Node(self.name, origin, [name_of(type(live)), *meta], fields, [])

    def bare_node(self, live: Live, origin: int | None, *meta: Value) -> Node:
        return Node(self.name, origin, [name_of(type(live)), *meta], {}, [])

    def capture(self, live: Live, number: int, origin: int | None, capture: Capture) -> Node:
        return self.node(live, origin, capture)

    def fits(self, live: Live, node: Node) -> bool:
        """Returns whether write() could make `live` equal to `node`."""
        return bool(name_of(type(live)) == node.meta[0])

    def match(self, live: Live, node: Node, restore: Restore) -> None:
        """Offers the object's children for the node's. No object has been written to yet."""
        fields = self.fields(live) if node.fields else {}
        for name, value in node.fields.items():
            restore.match(value, fields.get(name, ABSENT))

    def offer(self, live: Live, node: Node, restore: Restore) -> None:
        """Does what match() does, for a kind whose objects are always made anew."""

    def make(self, node: Node, restore: Restore) -> Live:
        """Returns a new object for write() to fill, or ABSENT."""
        raise Lost(f"a {node.meta[0][1]} that the restarted script has not made")

    def write(self, live: Live, node: Node, restore: Restore) -> None:
        self.restored_fields(live, node, restore)

    def restored_fields(self, live: Live, node: Node, restore: Restore) -> dict[str, Live]:
        """Returns the fields that have to be set."""
        current = self.fields(live) if node.fields else {}
        changes = {}
        for name, value in node.fields.items():
            now = current.get(name, ABSENT)
            if (wanted := restore.child(node, name, value, now)) is not now:
                changes[name] = wanted
        return changes
