"""A record brings a second copy of some objects to where the first has come, within one process."""

import collections
import copy
import dataclasses
import io
import itertools
import random
import time

import numpy as np
import pytest
import torch
from torch import nn

import lockstep
from lockstep._snapshots.capture import Baseline, Capture
from lockstep._snapshots.kinds.base import Aim, Depth
from lockstep._snapshots.origins import Origins
from lockstep._snapshots.record import Record, checksum
from lockstep._snapshots.restore import CannotRestore, Restore
from lockstep._snapshots.scopes import Scope


def resumed(set_up, train):
    """Returns the trained variables, those of a restarted script, and the record between them."""
    old = set_up()
    baseline = Baseline({"": Scope(old)}, has_trained=False)
    train(old)
    record = Record.from_bytes(Capture({"": Scope(old)}, Depth.FULL, baseline).record.to_bytes())
    new = set_up()
    origins = Origins(
        Record.from_tree(baseline.tree), Baseline({"": Scope(new)}, has_trained=False)
    )
    Restore(record, {"": Scope(new)}, Aim.EXACT, origins)
    return old, new, record


@dataclasses.dataclass(slots=True)
class Slotted:
    count: int


Pair = collections.namedtuple("Pair", "first second")


@pytest.mark.parametrize(
    "value",
    [
        [1, 2.5, "é\udc80", None, b"\xff", 10**30, (1, (2,)), range(1, 9, 2), 1j, float("inf")],
        {1: "a", (2, 3): {4}, "s": frozenset("ab"), torch.float16: torch.Size([2])},
        [collections.deque([1], 3), collections.Counter("aab"), collections.OrderedDict(b=1, a=2)],
        [Slotted(3), Pair(1, [2]), bytearray(b"ab"), np.float32(0.1), np.str_("text")],
        list(range(5000)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_value_that_the_loop_has_made_comes_back(value):
    _, new, _ = resumed(dict, lambda old: old.update(value=copy.deepcopy(value)))
    assert new["value"] == value
    assert repr(new["value"]) == repr(value) or type(value) is dict


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.randn(3, 4, 5, 6).to(memory_format=torch.channels_last),
        lambda: torch.randn(5).bfloat16()[1:].expand(3, 4),
        lambda: torch.randn(4, dtype=torch.complex64),
        lambda: torch.eye(3).to_sparse(),
        lambda: torch.empty(0, 3),
        lambda: np.asfortranarray(np.random.rand(30, 40))[::-2, 3:],
        lambda: np.array(3.5),
        lambda: torch.randn(6, 4).numpy()[:, ::2],
    ],
)
def test_tensor_or_array_keeps_its_values_and_layout(make):
    old, new, _ = resumed(dict, lambda old: old.update(x=make()))
    torch.testing.assert_close(*(copy.deepcopy(side["x"]) for side in (new, old)), rtol=0, atol=0)
    if isinstance(old["x"], torch.Tensor) and not old["x"].is_sparse:
        assert new["x"].stride() == old["x"].stride()


def test_views_stay_views_and_unchanged_data_stays_out():
    def set_up():
        torch.manual_seed(0)
        data = torch.randn(100_000)
        return {"data": data, "batch": data[:4], "model": nn.Linear(2, 2)}

    def train(old):
        old["batch"] = old["data"][8:12]
        old["best"] = old["model"].state_dict()
        old["model"].weight.data.add_(1)

    old, new, record = resumed(set_up, train)
    assert sum(map(len, record.blobs)) < 1000
    assert new["data"].equal(old["data"])
    assert new["batch"].data_ptr() == new["data"][8:].data_ptr()
    assert new["best"]["weight"].data_ptr() == new["model"].weight.data_ptr()
    assert new["model"].weight.equal(old["model"].weight)


def test_only_what_says_where_the_process_runs_is_taken_from_the_new_one(tmp_path):
    for name in ("kept0", "kept1", "moved1"):
        (tmp_path / name).mkdir()
    starts = itertools.count()

    def set_up():
        n = next(starts)
        folders = {name: f"{tmp_path}/{name}{n}" for name in ("kept", "moved")}
        return folders | {"local_rank": n, "first_epoch": n, "began": time.time()}

    old, new, _ = resumed(set_up, lambda old: old.update(passed_on=old["moved"]))
    here = f"{tmp_path}/moved1"
    assert new == old | {"local_rank": 1, "moved": here, "passed_on": here}


def test_state_within_containers_and_other_libraries_comes_back():
    def set_up():
        return {
            "histories": {index: [] for index in range(1200)},
            "objects": np.empty(3, object),
            "rows": np.zeros(2, [("a", "f4"), ("b", "i8")]),
            "file": io.BytesIO(),
            "generator": np.random.default_rng(0),
        }

    def train(old):
        old["histories"][1100].append(1)
        old["objects"][1] = ("a", [2])
        old["rows"][1] = (0.5, 3)
        old["file"].write(b"best")
        old["generator"].spawn(2)

    def observe(histories, objects, rows, file, generator):
        child = generator.spawn(1)[0]
        return (
            histories,
            objects.tolist(),
            rows.tolist(),
            file.getvalue(),
            file.tell(),
            child.random(),
        )

    old, new, _ = resumed(set_up, train)
    assert observe(**new) == observe(**old)


@pytest.mark.parametrize("set_up", [dict, lambda: {"array": np.zeros(9)}])
def test_tensor_and_array_go_on_sharing_memory(set_up):
    def train(old):
        old["tensor"] = torch.as_tensor(old.setdefault("array", np.zeros(9))[2:])
        old["other"] = torch.zeros(5)
        old["view"] = old["other"].numpy()[1:]

    _, new, _ = resumed(set_up, train)
    new["array"][2] = new["view"][0] = 7
    assert (new["tensor"][0], new["other"][1]) == (7, 7)


def test_backward_pass_into_a_graph_from_before_the_snapshot_is_refused():
    def train(old):
        old["losses"] = [old["weight"].square().sum()]

    _, new, _ = resumed(lambda: {"weight": nn.Parameter(torch.ones(3))}, train)
    assert new["losses"][0].item() == 3
    with pytest.raises(SystemExit, match="a graph from before the snapshot"):
        (new["losses"][0] + new["weight"].sum()).backward()


def test_generators_go_on_alike():
    def train(old):
        old.update(a=random.Random(1), b=np.random.default_rng(2), c=np.random.RandomState(3))
        old.update(
            d=torch.Generator().manual_seed(4), e=enumerate(zip("abcd", range(9), strict=False))
        )
        next(old["e"])

    def draw(a, b, c, d, e):
        return a.random(), b.random(), c.rand(), torch.rand((), generator=d).item(), next(e)

    old, new, _ = resumed(dict, train)
    assert draw(**new) == draw(**old)


@pytest.mark.parametrize("convert", [torch.clone, torch.Tensor.tolist])
def test_data_that_the_restarted_script_makes_otherwise_is_named(convert):
    with pytest.raises(CannotRestore, match=r"`data.*` is data that the restarted script has made"):
        resumed(lambda: {"data": convert(torch.randn(10_000))}, lambda _: None)


def test_checksum_changes_with_a_bit_a_swap_or_the_sign():
    values = torch.randn(1_000_003, dtype=torch.float64)
    swapped, flipped = values.clone(), values.clone()
    swapped[[5, 900]] = values[[900, 5]]
    flipped.view(torch.int64)[777_777] ^= 1
    assert len({checksum(x.view(torch.uint8)) for x in (values, swapped, flipped, -values)}) == 4


def test_keep_refuses_what_it_cannot_change_in_place():
    with pytest.raises(TypeError, match="cannot change step in place"):
        lockstep.keep(step=0)
