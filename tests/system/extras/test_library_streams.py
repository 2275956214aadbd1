"""Hugging Face's and WebDataset's streams, beside what the libraries give by themselves."""

import collections
import gzip
import io
import os
import random
import runpy
import tarfile
from pathlib import Path

import datasets
import pytest
import torch
import webdataset as wds
import workloads
from datasets.distributed import split_dataset_by_node
from harness import recipes
from harness.cli import lockstep as command
from harness.programs import ROOT
from harness.streams import loader_of, read_epoch, samples_in
from torch import nn

import lockstep
from lockstep._checks import stream_consistency
from lockstep._streams.kinds import shards_of
from lockstep._streams.loader import read_whole
from lockstep._streams.shards import ShardError

SIZES = (23, 5, 0, 41, 17, 30, 9)
SHARDS = [range(100 * shard, 100 * shard + size) for shard, size in enumerate(SIZES)]
NUMBERS = [number for shard in SHARDS for number in shard]


@pytest.fixture(autouse=True)
def _in_folder_of_shards(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    for index, numbers in enumerate(SHARDS):
        Path(f"{index}.jsonl").write_text("".join(f'{{"n": {n}}}\n' for n in numbers))
        with tarfile.open(f"{index}.tar", "w", format=tarfile.USTAR_FORMAT) as archive:
            for number in numbers:
                member = tarfile.TarInfo(f"{number}.cls")
                member.size = len(str(number))
                archive.addfile(member, io.BytesIO(str(number).encode()))


def lines(shards=range(7)):
    files = [f"{shard}.jsonl" for shard in shards]
    return datasets.load_dataset("json", data_files=files, split="train", streaming=True)


def tars(urls="{0..6}.tar", **options):
    data = wds.WebDataset(urls, **{"shardshuffle": False} | options)
    return data.decode().map(lambda sample: {"n": sample["cls"]})


def generated():
    def rows(shards):
        yield from ({"n": number} for shard in shards for number in SHARDS[shard])

    return datasets.IterableDataset.from_generator(rows, gen_kwargs={"shards": list(range(7))})


def in_memory():
    # The filter leaves a mapping of indices over the table, as a split or a shuffle does.
    table = datasets.Dataset.from_dict({"n": [-1, *NUMBERS]}).filter(lambda row: row["n"] >= 0)
    return table.to_iterable_dataset(5)


def parquet():
    for shard in (0, 3):
        datasets.Dataset.from_dict({"n": list(SHARDS[shard])}).to_parquet(f"{shard}.parquet")
    files = ["0.parquet", "3.parquet"]
    return datasets.load_dataset("parquet", data_files=files, split="train", streaming=True)


def interleaved(first=(0, 1, 2), second=(3, 4, 5, 6), **options):
    return datasets.interleave_datasets([lines(first), lines(second)], **options)


def numbers_in(samples):
    return [int(sample["n"]) for sample in samples]


def steps_of(make, *, workers=0, **options):
    """Every loader gets a pipeline of its own, as every trainer does."""
    return read_epoch(lambda: loader_of(make(), workers=workers, collate=numbers_in), **options)


def is_odd(row):
    return row["n"] % 2 == 1


def twice(rows):
    return {"n": [each for number in rows["n"] for each in (number, -number)]}


ONCE = {"stopping_strategy": "all_exhausted_without_replacement"}
PIPELINES = {
    "json": lines,
    "shuffle without a seed": lambda: lines().shuffle(buffer_size=8),
    "filter and shuffles": lambda: lines().shuffle(1, buffer_size=8).filter(is_odd).shuffle(),
    "batched map": lambda: lines().map(twice, batched=True, batch_size=7).with_format("torch"),
    "columns": lambda: lines().rename_column("n", "m").rename_column("m", "n").select_columns("n"),
    "arrow map": lambda: lines().with_format("arrow").map(lambda t: t).with_format("numpy"),
    "generator": lambda: generated().shuffle(buffer_size=5),
    "in memory": lambda: in_memory().shuffle(buffer_size=5),
    "parquet": lambda: parquet().shuffle(buffer_size=5),
    "one file": lambda: lines([3]).map(lambda _, n: {"n": n}, with_indices=True).shuffle(),
    "shard": lambda: lines().shard(2, 1),
    "take": lambda: lines().take(50).shuffle(buffer_size=8),
    "take after shuffle": lambda: lines().shuffle(3, buffer_size=20).take(50),
    "skip": lambda: lines().filter(is_odd).skip(20).shuffle(buffer_size=8),
    "skip in one file": lambda: lines([3]).shuffle(3, buffer_size=8).skip(20),
    "repeat": lambda: lines().shuffle(buffer_size=8).repeat(2),
    "concatenate": lambda: datasets.concatenate_datasets([lines([0, 1]).repeat(2), generated()]),
    "shuffled concatenation": lambda: datasets.concatenate_datasets(
        [lines([0, 1]), lines([3])]
    ).shuffle(),
    "interleave": lambda: interleaved(**ONCE),
    "weighted interleave": lambda: interleaved(probabilities=[0.2, 0.8], **ONCE).shuffle(),
    "first exhausted": lambda: interleaved([0]),
    "all exhausted": lambda: interleaved([1], stopping_strategy="all_exhausted"),
    "take of a mix": lambda: interleaved(probabilities=[0.3, 0.7], seed=1).take(40),
    "tar": tars,
    "tar shuffles": lambda: tars(shardshuffle=10).shuffle(8).select(is_odd),
    "tar detshuffle": lambda: tars(nodesplitter=wds.split_by_node).compose(wds.detshuffle(8)),
    "tar rebatched": lambda: tars().batched(5).unbatched().repeat(2),
    "tar stages": lambda: wds.DataPipeline(
        wds.SimpleShardList("{0..6}.tar"),
        wds.shuffle(10),
        wds.split_by_worker,
        wds.tarfile_to_samples(),
        wds.shuffle(8, initial=4),
        wds.map(lambda sample: {"n": int(sample["cls"])}),
    ),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_lanes_have_the_librarys_samples_wherever_they_are_read(name):
    make = PIPELINES[name]
    steps = steps_of(make)
    assert sorted(samples_in(steps)) == sorted(numbers_in(make()))
    assert steps_of(make, move_every=2) == steps
    assert steps_of(make, workers=2) == steps
    warnings = []
    assert stream_consistency.probe(loader_of(make()), reproducible=True, warn=warnings.append)
    assert not warnings
    assert (
        loader_of(make()).lanes.shards.fingerprint() == loader_of(make()).lanes.shards.fingerprint()
    )


def by_chance(_):
    return random.random() < 0.5


@pytest.mark.parametrize(
    "make",
    [
        lambda: lines([3]).filter(by_chance).shuffle(buffer_size=8),
        lambda: datasets.interleave_datasets(
            [lines([n]).filter(by_chance) for n in (0, 3)], **ONCE
        ),
        lambda: tars("3.tar").rsample(0.5).shuffle(8),
    ],
)
def test_lanes_that_share_a_shard_agree_on_its_random_choices(make):
    steps = steps_of(make, move_every=1)
    alone = read_epoch(lambda: loader_of(make(), lanes=1, collate=numbers_in))
    assert sorted(samples_in(steps)) == sorted(set(samples_in(alone)))
    assert 5 < len(samples_in(steps)) < 50


@pytest.mark.parametrize(
    "shuffled",
    [lambda seed: lines([3]).shuffle(seed), lambda seed: tars("3.tar").shuffle(50, seed=seed)],
)
def test_shuffle_follows_the_epoch_and_both_seeds(shuffled):
    def order(own_seed=1, epoch=0, seed=0):
        loader = loader_of(shuffled(own_seed), lanes=1, collate=numbers_in, seed=seed)
        return tuple(samples_in(read_epoch(lambda: loader, epoch)))

    assert len({tuple(SHARDS[3]), order(), order(2), order(epoch=1), order(seed=1)}) == 5


@pytest.mark.parametrize(
    "make",
    [
        lambda: lines().repeat(None).shuffle(buffer_size=4),
        lambda: tars(resampled=True),
        lambda: tars().repeat(),
    ],
)
def test_endless_stream_has_only_whole_steps(make):
    steps = steps_of(make, max_steps=60)
    assert len(samples_in(steps)) == 60 * 12
    assert set(samples_in(steps)) == set(NUMBERS)
    assert steps_of(make, max_steps=60, move_every=25) == steps


def test_endless_stream_is_refused_for_evaluation():
    with pytest.raises(lockstep.Error, match="never ends"):
        read_whole(shards_of(tars(resampled=True)), torch.device("cpu"))


def test_interleave_that_stops_early_is_warned_of():
    assert "'first_exhausted' to each of 3 groups" in loader_of(interleaved()).collect().warnings[0]


def resumed():
    data = lines()
    data.load_state_dict(data.state_dict())
    return data


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda: lines().shuffle(1).skip(5), r"skip\(\) after shuffle\(\)"),
        (lambda: lines().shuffle().take(5), "without a seed"),
        (lambda: lines().skip(1000), "no shards"),
        (lambda: lines().add_column("m", NUMBERS), "add_column"),
        (lambda: lines().batch(4), r"batch\(\)"),
        (lambda: split_dataset_by_node(lines(), 0, 2), "split_dataset_by_node"),
        (lambda: datasets.concatenate_datasets([lines().repeat(None), lines()]), "repeat"),
        (lambda: datasets.interleave_datasets([lines().repeat(None)] * 2), "endless"),
        (resumed, "load_state_dict"),
        (lambda: datasets.IterableDatasetDict(train=lines()), "give one of them"),
        (lambda: tars().batched(4), r"batched\(\)"),
        (lambda: tars(resampled=True).with_epoch(100), "with_epoch"),
        (lambda: tars().slice(10), r"slice\(\)"),
        (lambda: tars().mcached(), "mcached"),
        (lambda: wds.WebLoader(tars()), "DataLoader for its source"),
    ],
)
def test_what_cannot_be_read_in_lanes_is_refused_by_name(make, complaint):
    with pytest.raises(lockstep.Error, match=complaint):
        loader_of(make())


def cut(size):
    return lambda path: os.truncate(path, size)


def overwrite(offset):
    def damage(path):
        with path.open("r+b") as file:
            file.seek(offset)
            file.write(b"nonsense")

    return damage


def cut_after_compressing(path):
    path.write_bytes(gzip.compress(path.read_bytes())[:-150])


@pytest.mark.parametrize(
    ("make", "file", "damage"),
    [
        (lines, "3.jsonl", overwrite(200)),
        (lines, "3.jsonl", cut(205)),
        (lines, "3.jsonl", Path.unlink),
        (parquet, "3.parquet", cut(200)),
        # A member takes 1,024 bytes. WebDataset alone takes the first three for the file's end.
        (tars, "3.tar", cut(10 * 1024)),
        (tars, "3.tar", cut(10 * 1024 + 100)),
        (tars, "3.tar", overwrite(10 * 1024)),
        (tars, "3.tar", cut(10 * 1024 + 513)),
        (tars, "3.tar", overwrite(10 * 1024 + 512)),
        (tars, "3.tar", cut_after_compressing),
        (tars, "3.tar", cut(0)),
        (tars, "3.tar", Path.unlink),
        (lambda: tars("pipe:cat {0..6}.tar"), "3.tar", cut(10 * 1024)),
    ],
)
def test_broken_shard_is_named(make, file, damage):
    stream = make()
    damage(Path(file))
    with pytest.raises(ShardError, match=f"cannot read the shard [^:]*(:cat )?{file} beyond"):
        steps_of(lambda: stream)


def test_users_handler_may_pass_over_a_broken_shard():
    os.truncate("3.tar", 10 * 1024)
    steps = steps_of(lambda: tars(handler=wds.ignore_and_continue))
    assert sorted(samples_in(steps)) == [n for n in NUMBERS if n not in SHARDS[3][10:]]


@pytest.mark.parametrize("make", [lambda: lines().shuffle(), lambda: tars().shuffle(10)])
def test_run_trains_and_evaluates_on_a_stream(make):
    model, seen = nn.Linear(1, 1), collections.Counter()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    run = lockstep.Run(model, optimizer, make(), global_batch=12, micro_batch=4)

    def loss(batch):
        numbers = batch["n"].float()
        return lockstep.Loss(model(numbers[:, None]).mean(), metrics={"n": numbers.mean()})

    for epoch in run.epochs(2):
        for step in epoch.steps(loss):
            seen[epoch.number] += step.metrics["n"] * step.weight
    assert seen == pytest.approx({0: sum(NUMBERS), 1: sum(NUMBERS)})
    assert run.evaluate(make(), loss)["n"] == pytest.approx(sum(NUMBERS) / len(NUMBERS))


def test_example_equals_plain_pytorch_through_a_kill_and_a_join(tmp_path, cluster):
    text, files = workloads.TEXT.read_text(), []
    for index, size in enumerate((3000, 800, 5000, 2000, 4000, 1500)):
        files.append(str(tmp_path / f"{index}.txt"))
        Path(files[-1]).write_text(text[5000 * index :][:size])
    script = ROOT / "examples/streaming.py"
    events = recipes.disturb(tmp_path, cluster, script, *files, "--width=16")
    command("export", tmp_path / "disturbed/job.yaml", tmp_path / "trained.pt")

    example = runpy.run_path(script)
    windows = [row["tokens"].tolist() for file in files for row in example["stream"]([file])]
    torch.manual_seed(0)
    model, losses = example["Model"](16), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
    for epoch in range(2):
        steps = read_epoch(lambda: loader_of(example["stream"](files), lanes=4), epoch)
        assert sorted(row["tokens"].tolist() for row in samples_in(steps)) == sorted(windows)
        for step in steps:
            optimizer.zero_grad()
            loss = model(torch.utils.data.default_collate(samples_in([step])))
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            losses.append(loss.item())
    assert events.values("step", "loss") == pytest.approx(losses, rel=1e-4)
    trained = torch.load(tmp_path / "trained.pt")
    torch.testing.assert_close(trained, dict(model.state_dict()), atol=1e-4, rtol=1e-4)
