"""Streams of the script's own: their lanes, and jobs that train on them through faults."""

import collections
import dataclasses
import itertools
import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import scripts
from harness.programs import until
from harness.streams import loader_of, read_epoch, samples_in
from torch import nn
from torch.utils.data import get_worker_info

import lockstep
from lockstep._streams.lanes import START, deal


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Numbers:
    """Shard n has numbers from 1000 * n on. Each sample that is read is noted in a file."""

    def __init__(self, *sizes):
        self.sizes, self.shards = sizes, range(len(sizes))

    def read_shard(self, shard):
        yield from self._read(shard, 0)

    def _read(self, shard, start):
        for number in range(1000 * shard + start, 1000 * shard + self.sizes[shard]):
            with Path("read").open("a") as log:
                print(number, file=log)
            yield number

    def all(self):
        return [1000 * shard + n for shard, size in enumerate(self.sizes) for n in range(size)]


class Seeking(Numbers):
    def read_shard(self, shard, start):
        offset = random.random()  # This is drawn once for the shard, and the rest for each sample.
        yield from (number + (offset + random.random()) / 4 for number in self._read(shard, start))


class Shuffled(Numbers):
    def read_shard(self, shard):
        assert get_worker_info() is None
        numbers = list(self._read(shard, 0))
        random.shuffle(numbers)
        yield from (number + (torch.rand(()).item() + np.random.rand()) / 4 for number in numbers)


def take_reads():
    numbers = Path("read").read_text().split()
    Path("read").write_text("")
    return list(map(int, numbers))


def test_every_lane_gets_an_equal_part_and_no_part_is_dealt_twice():
    for shards, lanes in itertools.product(range(1, 14), range(1, 9)):
        dealt = [
            [
                (piece.shard, position)
                for piece in deal(list(range(shards)), lane, lanes)
                for position in range(lanes)
                if position % piece.period in piece.stripe
            ]
            for lane in range(lanes)
        ]
        assert {len(cells) for cells in dealt} == {shards}
        assert sorted(itertools.chain(*dealt)) == [*itertools.product(range(shards), range(lanes))]


@pytest.mark.parametrize("kind", [Numbers, Seeking, Shuffled])
@pytest.mark.parametrize("sizes", [(50,), (0, 0, 1), (12, 12, 12), (23, 5, 0, 41, 17, 30, 9, 4)])
def test_each_sample_is_used_once_wherever_its_lane_is_read(kind, sizes):
    def steps(workers=0, **options):
        def collate(samples):
            return [sample + random.random() / 4 for sample in samples]

        stream = kind(*sizes)
        return read_epoch(lambda: loader_of(stream, workers=workers, collate=collate), **options)

    expected = steps()
    assert sorted(map(int, samples_in(expected))) == kind(*sizes).all()
    assert steps(move_every=1) == expected
    assert steps(workers=2, move_every=5) == expected
    assert steps(epoch=1) != expected


def test_one_shard_gives_the_steps_of_indexed_data():
    steps = read_epoch(lambda: loader_of(Numbers(14), lanes=3, micro_batch=2))
    assert steps == [
        {0: [0, 3], 1: [1, 4], 2: [2, 5]},
        {0: [6, 9], 1: [7, 10], 2: [8, 11]},
        {0: [12], 1: [13]},
    ]


def test_stored_cursor_keeps_its_meaning():
    """These values are in checkpoints. A change to them needs a new format."""
    loader = loader_of(Shuffled(3, 4, 5, 6, 7), lanes=2, collate=lambda b: list(map(int, b)))
    batch, _, cursor = loader.open_lanes(1, {1: START}).read(1)
    assert (batch, cursor) == ([3002, 3005, 3001, 3003], (2311922801709154304, 4, False))


def test_drop_last_drops_each_lanes_short_batch():
    steps = read_epoch(lambda: loader_of(Numbers(9, 3, 8), shuffle=False, drop_last=True))
    assert sorted(samples_in(steps)) == [*range(8), *range(2000, 2008)]


@pytest.mark.parametrize("workers", [0, 2])
def test_regroup_rereads_only_the_lanes_that_have_moved(workers):
    stream = Numbers(*[40] * 6)
    loader = loader_of(stream, workers=workers, shuffle=False)
    feed = loader.open_lanes(0, {0: START, 1: START})
    for _ in range(12):
        cursors = {lane: feed.read(lane)[2] for lane in (0, 1)}
    # A step fails after its loss has spoilt the batch, and with the next step's on its way.
    for lane in (0, 1):
        feed.read(lane)[0].clear()
    feed.prefetch()

    # Lane 1 leaves, and lane 2 comes with the same cursor but for the sample's checksum.
    feed = loader.open_lanes(0, {0: cursors[0], 2: (1, 8, False)})
    batches = [feed.read(lane)[0] for _ in range(8) for lane in (0, 2)]
    assert [*itertools.chain(*batches[::2])] == [*range(3008, 3040)]
    assert [*itertools.chain(*batches[1::2])] == [*range(5008, 5040)]
    reads = collections.Counter(take_reads())
    assert set(reads.values()) == {1}
    assert 2000 not in reads


@pytest.mark.parametrize(("kind", "reread"), [(Numbers, 36), (Seeking, 5)])
@pytest.mark.parametrize("steps", [19, 189])
def test_move_costs_the_same_however_far_the_lane_has_come(kind, reread, steps):
    stream = kind(*[40] * 20)
    feed = loader_of(stream, lanes=1, shuffle=False).open_lanes(0, {0: START})
    for _ in range(steps):
        cursor = feed.read(0)[2]
    expected = feed.read(0)
    take_reads()
    assert loader_of(stream, lanes=1, shuffle=False).open_lanes(0, {0: cursor}).read(0) == expected
    assert sum(number < int(expected[0][0]) for number in take_reads()) == reread


@pytest.mark.parametrize(("changed", "finding"), [(Shuffled(40), "another"), (Numbers(3), "no")])
def test_lane_that_arrives_elsewhere_is_warned_of(changed, finding):
    cursor = loader_of(Numbers(40), lanes=1).open_lanes(0, {0: START}).read(0)[2]
    loader = loader_of(changed, lanes=1)
    loader.open_lanes(0, {0: cursor}).read(0)
    (warning,) = loader.collect().warnings
    assert f"the shard 0 has {finding} sample where the job had stopped" in warning


def train(stream, **options):
    """Returns the Run after an epoch, and each step's weight."""
    model = nn.Linear(1, 1)
    options = {"global_batch": 6, "micro_batch": 2, "num_workers": 0} | options
    run = lockstep.Run(model, torch.optim.SGD(model.parameters(), 0.1), stream, **options)

    def loss(batch):
        return model(batch.float().view(-1, 1)).mean()

    return run, [step.weight for epoch in run.epochs(1) for step in epoch.steps(loss)]


@dataclasses.dataclass
class Made:
    read_shard: object
    shards: object = ("a.txt", "b.txt", "c.txt")


def test_fingerprint_has_the_files_names_and_order_but_not_their_places():
    def fingerprint(*shards):
        return loader_of(Made(list, shards)).lanes.shards.fingerprint()

    usual = fingerprint("/data/a.tar", "/data/b.tar")
    assert fingerprint(Path("/my copy/a.tar"), "s3://bucket/b.tar?signature=x/y") == usual
    assert fingerprint("/data/b.tar", "/data/a.tar") != usual
    assert fingerprint("/data/a.tar", "/data/c.tar") != usual


def with_own_generator():
    generator = random.Random(0)
    return Made(lambda _: generator.sample(range(20), 20))


def with_one_iterator():
    numbers = iter(range(100))
    return Made(lambda _: numbers)


@pytest.mark.parametrize(
    ("attempt", "complaint"),
    [
        (lambda: train(n for n in range(9)), "generator cannot be resumed.*read_shard"),
        (lambda: train(with_own_generator()), "the shard a.txt gives other samples"),
        (lambda: train(with_own_generator(), num_workers=1), "a.txt gives other samples"),
        (lambda: train(with_one_iterator()), "gives other samples"),
        (lambda: train(Made(lambda _, start: range(20))), "it must begin at that sample"),
        (lambda: train(Made(list, shards=3)), "`shards` is a int"),
        (lambda: train(Made(list, shards={"a", "b"})), "`shards` is a set"),
        (lambda: train(Numbers()), "no shards"),
        (lambda: train(Numbers(0, 0)), "no batch"),
        (lambda: train(Numbers(9), micro_batch=None), "pass a micro_batch"),
        (lambda: train(Numbers(9), micro_batch=4), "divide"),
        (lambda: train(Numbers(9), order=lambda _, positions: positions), "remove order"),
    ],
)
def test_refusal(attempt, complaint):
    with pytest.raises(lockstep.Error, match=complaint):
        attempt()


def test_sample_that_cannot_be_collated_names_its_shard():
    stream = Made(
        lambda name: [torch.zeros(2 if name == "b.txt" and n == 5 else 1) for n in range(9)]
    )
    with pytest.raises(RuntimeError, match=r"cannot collate samples of the shard b\.txt: .*size"):
        train(stream, num_workers=1)


@pytest.mark.parametrize(
    ("sizes", "weights", "warning"),
    [
        ((6, 6, 5), [6, 6, 5], None),
        ((6, 6), [6, 6], "fewer shards (2) than the job has lanes (3"),
        ((40, 2, 0), [4] + [2] * 19, "so uneven"),
    ],
)
def test_few_and_uneven_shards_are_warned_of(capfd, sizes, weights, warning):
    assert train(Numbers(*sizes))[1] == weights
    warnings = [line for line in capfd.readouterr().err.splitlines() if "the stream" in line]
    assert [warning in line for line in warnings] == [True] * bool(warning)


def test_evaluation_has_each_sample_once_and_leaves_the_generators_alone():
    run, _ = train(Numbers(6, 6, 6))
    before = torch.get_rng_state(), random.getstate()
    scores = run.evaluate(
        Shuffled(7, 0, 4), lambda batch: lockstep.Loss(batch.mean(), predictions={"n": batch})
    )
    assert sorted(scores.predictions["n"].long().tolist()) == Numbers(7, 0, 4).all()
    assert torch.equal(torch.get_rng_state(), before[0])
    assert random.getstate() == before[1]


# The job counts its uses of each number in its state, through the gradient of a table.
COUNTING = """
    import json, random

    class Lines:
        shards = sorted(Path().glob("*.jsonl"))

        def read_shard(self, path):
            buffer = []
            for line in path.open():
                buffer.append(json.loads(line))
                if len(buffer) == 5:
                    yield buffer.pop(random.randrange(5))
            yield from buffer

    torch.manual_seed(0)
    model = nn.Embedding.from_pretrained(torch.zeros(200, 2), freeze=False)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    run = lockstep.Run(
        model, optimizer, Lines(), global_batch=6, micro_batch=2, reproducible=True, num_workers=1
    )
    last_step = 0

    def loss(batch):
        if str(last_step + 1) in sys.argv[1:] and first_to(f"died-{last_step}"):
            die()
        rows = model(batch)
        return rows[:, 0].mean() + (rows[:, 1] - torch.rand(len(rows))).square().mean()

    for epoch in run.epochs(2):
        for step in epoch.steps(loss):
            uses = (model.weight.grad[:, 0] * step.weight).round()
            run.values["uses"] = run.values.get("uses", 0) + uses
            optimizer.step()
            last_step = step.number
    if run.is_leader:
        Path("uses.json").write_text(json.dumps(run.values["uses"].tolist()))
    """
CUTS = (0, 40, 47, 47, 110, 135, 160, 200)


def write_counting_job(folder):
    scripts.write_job(folder, COUNTING)
    for index, (begin, end) in enumerate(itertools.pairwise(CUTS)):
        (folder / f"{index}.jsonl").write_text("".join(f"{n}\n" for n in range(begin, end)))


def run_counting_job(folder, trainers, *deaths, **keys):
    events = scripts.run(folder, trainers, "train.py", *deaths, **keys)
    if events.finished["state"] == "succeeded":
        assert json.loads((folder / "uses.json").read_text()) == [2] * 200
        assert not [text for text in events.values("warning", "message") if "differ" in text]
    return events


def test_job_uses_each_sample_once_and_has_the_same_bits_on_any_trainers(tmp_path):
    hashes = set()
    for trainers, deaths in ((1, [20]), (2, []), (3, [7, 30, 55])):
        write_counting_job(folder := tmp_path / str(trainers))
        keys = {"workers": {"min": 1}, "checkpoint": {"every_steps": 8}}
        events = run_counting_job(folder, trainers, *deaths, **keys)
        assert len(list(folder.glob("died-*"))) == len(deaths)
        hashes.add(events.finished["weights_hash"])
    assert len(hashes) == 1


@pytest.mark.parametrize("trainers", [1, 2])
def test_broken_shard_is_named_and_the_job_goes_on_once_it_is_mended(tmp_path, trainers):
    write_counting_job(tmp_path)
    whole = (tmp_path / "3.jsonl").read_text()
    (tmp_path / "3.jsonl").write_text(whole.replace("90", "9o"))
    failed = run_counting_job(tmp_path, trainers, workers={"max_restarts": 0})
    assert "cannot read the shard 3.jsonl beyond its first 39" in failed.finished["error"]
    assert "JSONDecodeError" in failed.finished["error"]

    (tmp_path / "3.jsonl").write_text(whole)
    (tmp_path / "7.jsonl").touch()
    assert "data.shards is 8, not 7" in run_counting_job(tmp_path, 1).finished["error"]
    (tmp_path / "7.jsonl").unlink()
    resumed = run_counting_job(tmp_path, 1)
    assert resumed.finished["state"] == "succeeded"
    assert resumed.values("resumed", "step") == failed.values("step", "step")[-1:]


# Its arguments are the epochs, max_steps, the step in which it stops, and each shard's size.
SIZED = """
    epochs, max_steps, stop, *sizes = map(int, sys.argv[1:])

    class Ones:
        shards = range(len(sizes))

        def read_shard(self, shard):
            yield from torch.ones(sizes[shard], 4)
            if Path("broken").exists() and shard == 1:
                raise ValueError("a bad line")

    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    options = {"shuffle": False, "reproducible": True, "num_workers": 0}
    run = lockstep.Run(model, optimizer, Ones(), global_batch=4, micro_batch=2, **options)
    for epoch in run.epochs(epochs, max_steps=max_steps or None):
        for step in epoch.steps(loss):
            optimizer.step()
            if step.number == stop:
                run.stop()
            if step.number == 4 and run.is_leader and Path("saves").exists():
                run.save("four")
    """


@pytest.mark.parametrize(
    ("first", "second", "steps"),
    [((1, 99, 0), (2, 99, 0), [3, 4]), ((3, 0, 3), (3, 0, 3), []), ((3, 3, 0), (3, 5, 0), [4, 5])],
)
def test_ended_job_goes_on_only_if_it_is_made_longer(tmp_path, first, second, steps):
    scripts.write_job(tmp_path, SIZED)
    scripts.run(tmp_path, 1, "train.py", *first, 4, 4)
    again = scripts.run(tmp_path, 1, "train.py", *second, 4, 4)
    assert (again.finished["state"], again.values("step", "step")) == ("succeeded", steps)


def test_job_that_was_stopped_early_goes_on_if_changes_are_allowed(tmp_path):
    scripts.write_job(tmp_path, SIZED)
    scripts.run(tmp_path, 1, "train.py", 2, 0, 3, 4, 4)
    again = scripts.run(tmp_path, 1, "train.py", 2, 0, 3, 4, 4, allow_changes=True)
    assert (again.finished["state"], again.values("step", "step")) == ("succeeded", [4])


def test_job_goes_on_when_mending_a_shard_leaves_nothing_of_the_epoch(tmp_path):
    scripts.write_job(tmp_path, SIZED)
    (tmp_path / "broken").touch()
    arguments = ("train.py", 2, 0, 0, 2, 40)
    failed = scripts.run(tmp_path, 1, *arguments, workers={"max_restarts": 0})
    assert "a bad line" in failed.finished["error"]
    (tmp_path / "broken").unlink()
    resumed = scripts.run(tmp_path, 1, *arguments)
    assert resumed.finished["state"] == "succeeded"
    assert resumed.values("epoch", "samples") == [42, 42]


def test_leader_whose_lanes_have_ended_still_saves_at_once(tmp_path):
    scripts.write_job(tmp_path, SIZED)
    (tmp_path / "saves").touch()
    events = scripts.run(tmp_path, 2, "train.py", 1, 0, 0, 2, 16)
    assert events.values("checkpoint", "step") == [4, 8]


def test_move_is_a_long_task_and_so_no_hang(tmp_path, cluster):
    job = scripts.write_job(
        tmp_path,
        """
        class Slow:
            shards = ["a", "b", "c"]

            def read_shard(self, name):
                if last_step in (9, 10) and first_to("rereading"):
                    wait_for("may-go-on")
                yield from torch.ones(20, 4)

        model, last_step = nn.Linear(4, 1), 0
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        run = lockstep.Run(model, optimizer, Slow(), global_batch=3, micro_batch=1, num_workers=0)
        for step in run.steps(loss, max_steps=20):
            last_step = step.number
            if step.number == 10 and first_to("died"):
                wait_for("may-die")
                die()
        """,
        workers={"min": 3},
    )
    cluster.worker("a", 3)
    watch = cluster.watch(name := cluster.submit(job))
    watch.event("step")
    cluster.cli("scale", name, "--min", 1)
    (tmp_path / "may-die").touch()
    until(lambda: "rereading a shard" in cluster.cli("status", name))
    (tmp_path / "may-go-on").touch()
    assert watch.wait() == 0
