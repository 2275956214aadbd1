"""Jobs with our Trainer that lose trainers, gain some and resume, beside Transformers' own loop."""

import json
import runpy
import struct
import sys
from pathlib import Path

import mlflow
import peft
import pytest
import torch
import transformers
import trl
import workloads
from harness.cli import run
from harness.huggingface import (
    NO_DROPOUT,
    assert_same_log,
    assert_same_weights,
    byte_tokenizer,
    texts,
    tiny_gpt,
)
from harness.programs import ROOT, program_path, until
from harness.streams import loader_of, read_epoch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader
from wandb.proto.wandb_internal_pb2 import Record

EXAMPLE = ROOT / "examples/trainer.py"
SFT = ROOT / "examples/sft.py"
OUR_IMPORT = "from lockstep.transformers import Trainer"


def write_job(folder, *command, **keys):
    job = {
        "command": [program_path("python"), *map(str, command)],
        "working_dir": ".",
        "checkpoint": {"dir": "out"},
    }
    (folder / "job.yaml").write_text(json.dumps(job | keys))
    return folder / "job.yaml"


def run_plainly(script, *arguments):
    """Runs a script in this process, with the one import changed back."""
    source = Path(script).read_text()
    assert OUR_IMPORT in source
    Path("plain.py").write_text(source.replace(OUR_IMPORT, "from transformers import Trainer"))
    call_main("plain.py", *arguments)


def call_main(script, *arguments, **replacements):
    main = runpy.run_path(str(script))["main"]
    main.__globals__.update(replacements)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [str(script), *map(str, arguments)])
        main()


def disturb(cluster, folder, deaths, *command, **env):
    """Runs a script on two trainers, kills the leader at each of the steps, and returns the events.

    The job is scaled before the first of them is replaced, which must not change its batch.
    """
    cluster.worker("a")
    cluster.worker("b")
    script = ROOT / "tests/programs/disturb_trainer.py"
    workers = {"min": 2, "max": 2, "hang_timeout": 0}
    watch = cluster.watch(
        cluster.submit(write_job(folder, script, deaths, *command, workers=workers, env=env))
    )
    watch.event("generation")
    cluster.cli("scale", "job", "--min", 1, "--max", 3)
    (folder / "may-die").touch()

    def joiner_waits():
        status = cluster.status("job")
        assert status["state"] == "running", cluster.cli("logs", "job")[-4000:]
        return status["generation"] == 2 and "waiting for a seat" in str(status["trainers"])

    until(joiner_waits)
    (folder / "joiner-ready").touch()
    assert watch.wait() == 0, cluster.cli("logs", "job")[-4000:]
    events = watch.events()
    assert [text for text in events.values("warning", "message") if "SIGKILL" not in text] == []
    return events


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def state_of(folder):
    return json.loads(Path(folder, "trainer_state.json").read_text())


def wandb_records(file):
    """The file is a LevelDB log: blocks of 32 KiB, with records that may come in pieces."""
    data, at, record = file.read_bytes(), 7, b""
    while at < len(data):
        _, length, kind = struct.unpack_from("<IHB", data, at)
        record, at = record + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):
            yield record
            record = b""
        if (left := -at % (32 << 10)) < 7:
            at += left


def losses_in_wandb(file):
    for data in wandb_records(file):
        items = Record.FromString(data).history.item
        row = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}
        if "train/loss" in row:
            yield row["train/global_step"], row["train/loss"]


def test_example_loses_two_leaders_and_equals_transformers(tmp_path, cluster, monkeypatch):
    """The first leader dies before it has saved the best model, and a joiner ends the job."""
    monkeypatch.chdir(tmp_path)
    tiny_gpt().save_pretrained("tiny")
    byte_tokenizer().save_pretrained("tiny")
    # The validation text repeats a letter, which training makes ever less likely.
    Path("text").write_text("\n\n".join(texts(45) + ["Q" * 60] * 5))
    arguments = ("text", "--model=tiny", "--epochs=5", "--learning-rate=3e-3", "--evaluate-every=4")
    store = (tmp_path / "mlruns").as_uri()
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    reports = ("--report-to", "tensorboard", "mlflow", "wandb")
    events = disturb(
        cluster, tmp_path, "4,14", EXAMPLE, *arguments, *reports, MLFLOW_TRACKING_URI=store
    )
    run_plainly(EXAMPLE, *arguments, "--accumulate=4", "--output=plain")

    sizes = [len(members) for members in events.values("generation", "members")]
    assert sizes[:4] == [2, 1, 2, 1]
    ours, theirs = state_of("tuned"), state_of("plain")
    assert (theirs["best_global_step"], theirs["global_step"], theirs["max_steps"]) == (4, 16, 30)
    assert (ours["best_model_checkpoint"], ours["global_step"]) == ("tuned/checkpoint-4", 16)
    # An epoch's short last step is padded otherwise, which Trainer's count of operations shows.
    for state in (ours, theirs):
        del state["log_history"][-1]["total_flos"]
    assert_same_log(ours["log_history"], theirs["log_history"])
    for folder in (".", "checkpoint-4", "checkpoint-16"):
        assert_same_weights(load(f"tuned/{folder}"), load(f"plain/{folder}"))
    assert state_of("tuned/checkpoint-4")["global_step"] == 4
    accuracies = [entry["eval_accuracy"] for entry in ours["log_history"] if "eval_loss" in entry]
    logged = events.values("metrics", "values")
    assert [entry["eval_accuracy"] for entry in logged if "eval_loss" in entry] == accuracies

    losses = pytest.approx({e["step"]: e["loss"] for e in ours["log_history"] if "loss" in e})
    (board,) = Path("tuned/runs").iterdir()
    scalars = EventAccumulator(str(board)).Reload().Scalars("train/loss")
    assert {scalar.step: scalar.value for scalar in scalars} == losses
    client = mlflow.MlflowClient(store)
    (tracked,) = client.search_runs(["0"])
    history = client.get_metric_history(tracked.info.run_id, "loss")
    assert {metric.step: metric.value for metric in history} == losses
    assert (tracked.info.status, tracked.data.params["warmup_steps"]) == ("FINISHED", "4")
    # Offline, each leader writes a file, and the server would merge those that have one id.
    files = sorted(Path("wandb").glob("offline-run-*/*.wandb"))
    assert (len(files), len({file.name for file in files})) == (3, 1)
    assert dict(losses_in_wandb(files[-1])) == losses

    output = cluster.cli("logs", "job")
    assert "global_batch is 8 on any number of trainers" in output
    # Each step is printed by one leader, except those at which a leader died.
    assert output.count("'grad_norm'") == 8 - 2


class SFTInTheJobsOrder(trl.SFTTrainer):
    """TRL's own trainer, which reads the stream's samples in the order of a job's four lanes."""

    def __init__(self, global_batch, **options):
        options["args"].gradient_accumulation_steps = global_batch // 2
        super().__init__(**options)

    def get_train_dataloader(self):
        settings = {"lanes": 4, "micro_batch": 2, "seed": self.args.seed, "shuffle": False}
        steps = read_epoch(
            lambda: loader_of(self.train_dataset, **settings), max_steps=self.args.max_steps
        )
        batches = [batch for step in steps for batch in step.values()]
        assert [len(batch) for batch in batches] == [2] * 4 * self.args.max_steps
        return DataLoader(batches, batch_size=None, collate_fn=self.data_collator)


@pytest.mark.parametrize(
    "model", ["tiny", pytest.param("distilbert/distilgpt2", marks=pytest.mark.slow)]
)
def test_lora_on_a_stream_loses_its_leader_and_equals_trl(tmp_path, cluster, monkeypatch, model):
    monkeypatch.chdir(tmp_path)
    if model == "tiny":
        base, tokenizer = tiny_gpt(), byte_tokenizer()
    else:
        base = transformers.AutoModelForCausalLM.from_pretrained(model, **NO_DROPOUT)
        tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    base.save_pretrained("base")
    tokenizer.save_pretrained("base")
    lines = workloads.TEXT.read_text().splitlines()
    files = [f"{number}.txt" for number in range(5)]
    for number, name in enumerate(files):
        Path(name).write_text("\n".join(lines[number * 200 :][: 60 + number * 20]))

    # A job takes one trainer's initial adapter, and the script makes that before Trainer's seed.
    Path("seeded.py").write_text("import torch\ntorch.manual_seed(0)\n" + SFT.read_text())
    arguments = (*files, "--model=base", "--steps=12")
    events = disturb(cluster, tmp_path, "4", "seeded.py", *arguments)
    torch.manual_seed(0)
    call_main(SFT, *arguments, "--output=plain", ElasticSFTTrainer=SFTInTheJobsOrder)

    assert [len(members) for members in events.values("generation", "members")] == [2, 1, 2]
    ours, theirs = (peft.AutoPeftModelForCausalLM.from_pretrained(f) for f in ("adapter", "plain"))
    assert_same_weights(ours, theirs, atol=2e-4)
    logs = [state_of(folder)["log_history"][:-1] for folder in ("adapter", "plain")]
    assert_same_log(
        *(
            [{key: e[key] for key in ("step", "loss", "grad_norm", "num_tokens")} for e in log]
            for log in logs
        )
    )
    unseen = tokenizer("\n".join(lines[1500:1520]), return_tensors="pt").input_ids[:, :128]
    assert ours(unseen, labels=unseen).loss < base.eval()(unseen, labels=unseen).loss


RESUMED = """
import sys
import torch, transformers
from harness.huggingface import byte_tokenizer, texts, tiny_gpt
from lockstep.transformers import Trainer

class Schedule(transformers.TrainerCallback):
    "It keeps plain attributes on itself and on the trainer, and knows nothing of Lockstep."

    def __init__(self, trainer):
        self.trainer, self.steps = trainer, []

    def on_step_begin(self, args, state, control, **_):
        self.steps.append(state.global_step)
        self.trainer.factor = 1 + len(self.steps) % 3

class Scaled(Trainer):
    factor = 1

    def compute_loss(self, *args, **kwargs):
        return self.factor * super().compute_loss(*args, **kwargs)

def main():
    output, accumulation, steps, rate, halved_after = sys.argv[1:]
    tokenizer = byte_tokenizer()
    trainer = Scaled(
        tiny_gpt(),
        transformers.TrainingArguments(
            output, max_steps=int(steps), learning_rate=float(rate), optim="sgd", logging_steps=1,
            optim_args="momentum=0.9", lr_scheduler_type="constant", per_device_train_batch_size=2,
            gradient_accumulation_steps=int(accumulation), use_cpu=True,
        ),
        transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        [tokenizer(text) for text in texts(40)],
    )
    trainer.add_callback(Schedule(trainer))
    if int(halved_after):
        trainer.create_optimizer()
        trainer.lr_scheduler = torch.optim.lr_scheduler.StepLR(
            trainer.optimizer, int(halved_after), 0.5
        )
    trainer.train()
    trainer.save_model()
    trainer.save_state()

if __name__ == "__main__":
    main()
"""


def test_job_resumes_at_another_size_with_its_batch_and_a_lower_rate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(RESUMED)
    run(write_job(tmp_path, "train.py", "ours", 1, 5, 0.1, 0), 2)
    longer = write_job(tmp_path, "train.py", "ours", 1, 9, 0.05, 0)
    events = run(longer, 1, "--allow-changes")
    run_plainly("train.py", "plain", 2, 9, 0.1, 5)

    assert [(step["step"], step["samples"]) for step in events.of("step")] == [
        (n, 4) for n in (6, 7, 8, 9)
    ]
    rates = [entry["learning_rate"] for entry in state_of("ours")["log_history"][:-1]]
    assert rates == [0.1] * 5 + [0.05] * 4
    assert_same_weights(load("ours"), load("plain"))


REPRODUCIBLE = """
import json, os, signal
from pathlib import Path
import datasets, transformers
from harness.huggingface import byte_tokenizer, texts, tiny_gpt
from lockstep.transformers import Trainer

tokenizer = byte_tokenizer()
samples = [dict(tokenizer(text)) for text in texts(22)]
trainer = Trainer(
    tiny_gpt(vocab_size=25_000, resid_pdrop=0.1),
    transformers.TrainingArguments(
        "tuned", num_train_epochs=2, per_device_train_batch_size=2, full_determinism=True,
        eval_strategy="epoch", save_strategy="epoch", load_best_model_at_end=True,
        metric_for_best_model="large_spread", use_cpu=True,
    ),
    transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
    samples,
    {
        "large": samples[:9],
        "streamed": datasets.Dataset.from_list(samples[:2]).to_iterable_dataset(),
    },
    compute_metrics=lambda outputs: {"spread": outputs.predictions[:, 0].std()},
    global_batch=6,
)
trainer.train()
if trainer.is_world_process_zero():
    if "DIE_AT_THE_END" in os.environ and not Path("died").exists():
        Path("died").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    trainer.save_metrics("test", trainer.predict(samples[:2]).metrics)
trainer.save_model()
trainer.save_state()
"""


@pytest.mark.slow
def test_full_determinism_gives_the_same_bits_on_one_two_and_three_trainers(tmp_path):
    """No evaluation here can be shared: one is a stream, and the other's logits are too large."""
    results = []
    for trainers, env in ((1, {}), (2, {"DIE_AT_THE_END": "1"}), (3, {})):
        folder = tmp_path / str(trainers)
        folder.mkdir()
        (folder / "train.py").write_text(REPRODUCIBLE)
        events = run(write_job(folder, "train.py", workers={"min": trainers}, env=env), trainers)
        assert {step["world_size"] for step in events.of("step")} == {trainers}
        assert (folder / "died").exists() == bool(env)
        log = state_of(folder / "tuned")["log_history"]
        results.append(
            (
                (folder / "tuned/model.safetensors").read_bytes(),
                [value for entry in log for key, value in entry.items() if key.endswith("spread")],
                json.loads((folder / "tuned/test_results.json").read_text())["test_loss"],
            )
        )
    assert len(results[0][1]) == 4
    assert results[0] == results[1] == results[2]
