"""A Trainer whose script, reference model or log could come to differ from its job's."""

import copy
from pathlib import Path

import accelerate
import datasets
import peft
import pytest
import torch
import transformers
import trl
from harness.cli import lockstep as cli
from harness.huggingface import assert_same_weights, byte_tokenizer, texts, tiny_gpt

import lockstep
from lockstep.transformers import Trainer, _process

TOKENIZER = byte_tokenizer()
COLLATE = transformers.DataCollatorForLanguageModeling(TOKENIZER, mlm=False)
TRAIN = [TOKENIZER(text) for text in texts(8)]
ARGUMENTS = {
    "per_device_train_batch_size": 2,
    "data_seed": 42,
    "optim": "sgd",
    "learning_rate": 0.01,
    "lr_scheduler_type": "constant",
    "save_strategy": "no",
    "disable_tqdm": True,
    "use_cpu": True,
    "bf16": False,
}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    if accelerate.PartialState._shared_state:
        _process.act_as_rank_zero(True)


def make(model, steps, kind=Trainer, **arguments):
    args = transformers.TrainingArguments("out", max_steps=steps, **ARGUMENTS | arguments)
    return kind(model, args, COLLATE, TRAIN, TRAIN[:2])


def resume(monkeypatch):
    monkeypatch.setenv("LOCKSTEP_RESUME_FROM", str(next(Path("checkpoints").iterdir()).resolve()))


def save_base(folder, shift=0.0):
    model = tiny_gpt()
    model.transformer.wpe.weight.data += shift
    model.save_pretrained(folder)


def lora(folder, alpha=4):
    """The adapter is drawn without a seed."""
    torch.seed()
    base = transformers.AutoModelForCausalLM.from_pretrained(folder)
    config = peft.LoraConfig(r=2, lora_alpha=alpha, target_modules=["c_attn"], fan_in_fan_out=True)
    return peft.get_peft_model(base, config)


def test_resume_with_another_base_or_adapter_is_named(monkeypatch, capfd):
    for folder, shift in (("a/base", 0), ("moved/base", 0), ("a/large", 0), ("retrained/base", 1)):
        save_base(folder, shift)
    make(lora("a/base"), 1).train()
    resume(monkeypatch)
    with pytest.raises(lockstep.Error, match="lora_alpha is 32, not 4"):
        make(lora("a/base", alpha=32), 3).train()
    with pytest.raises(lockstep.Error, match="model is large, not base"):
        make(lora("a/large"), 3).train()
    make(lora("moved/base"), 3).train()
    assert "other weights" not in capfd.readouterr().err
    make(lora("retrained/base"), 3).train()
    assert "other weights than this script, as in base_model.model.transformer.wpe" in (
        capfd.readouterr().err
    )


def dpo(kind, steps, **arguments):
    pairs = {"prompt": texts(8), "chosen": texts(8, seed=1), "rejected": texts(8, seed=2)}
    model = tiny_gpt(n_positions=512)
    return kind(
        model,
        copy.deepcopy(model),
        trl.DPOConfig("out", max_steps=steps, **ARGUMENTS | arguments),
        train_dataset=datasets.Dataset.from_dict(pairs),
        processing_class=TOKENIZER,
    )


class ElasticDPO(Trainer, trl.DPOTrainer):
    pass


def test_synced_reference_model_is_resumed(monkeypatch):
    syncing = {"sync_ref_model": True, "ref_model_sync_steps": 1, "learning_rate": 0.1}
    dpo(ElasticDPO, 2, **syncing).train()
    resume(monkeypatch)
    ours, theirs = (dpo(kind, 4, **syncing) for kind in (ElasticDPO, trl.DPOTrainer))
    ours.train()
    theirs.train()
    assert_same_weights(ours.ref_model, theirs.ref_model)
    assert_same_weights(ours.model, theirs.model)


def test_unregistered_state_gets_advice_that_fits_a_trainer(capfd):
    class Average(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            average.bias.data += 1

    average = torch.nn.Linear(1, 1)
    trainer = make(tiny_gpt(), 4)
    trainer.add_callback(Average)
    trainer.train()
    assert "afresh. Keep it in a callback that has state_dict()" in capfd.readouterr().err


def test_trainer_that_does_not_lead_keeps_the_log_and_is_warned(monkeypatch, capfd):
    class LogsOnRankZero(Trainer):
        def evaluate(self, **_):
            metrics = {"eval_score": self.state.global_step / 10}
            if self.args.should_log:
                self.log(metrics)
            self.control.should_evaluate = False
            return metrics

    monkeypatch.setattr(lockstep.Run, "is_leader", False)
    trainer = make(tiny_gpt(), 4, LogsOnRankZero, eval_strategy="steps", eval_steps=2)
    trainer.accelerator.wait_for_everyone()
    trainer.train()
    log = trainer.state.log_history
    assert [(e["step"], e["eval_score"]) for e in log if "eval_score" in e] == [(2, 0.2), (4, 0.4)]
    errors = capfd.readouterr().err
    assert "evaluate() logs nothing" in errors
    assert "wait_for_everyone" not in errors
    trainer.accelerator.wait_for_everyone()
    assert "wait_for_everyone() does not wait" in capfd.readouterr().err


def test_job_gets_the_scores_without_the_timings(monkeypatch):
    names = set()
    monkeypatch.setattr(lockstep.Run, "log", lambda _, **figures: names.update(figures))
    make(tiny_gpt(), 2, eval_strategy="steps", eval_steps=2, logging_steps=2).train()
    assert names == {"loss", "grad_norm", "learning_rate", "eval_loss", "train_loss"}


DPO = """
import datasets, trl
from harness.huggingface import byte_tokenizer
from lockstep.transformers import Trainer

class Elastic(Trainer, trl.DPOTrainer):
    pass

pairs = {"prompt": ["a", "b"], "chosen": ["c", "d"], "rejected": ["e", "f"]}
Elastic(
    "base",
    args=trl.DPOConfig(OUTPUT, max_steps=1, use_cpu=True, bf16=False),
    train_dataset=datasets.Dataset.from_dict(pairs),
    processing_class=byte_tokenizer(),
).train()
"""


def run_dpo(output, *flags):
    Path("train.py").write_text(DPO.replace("OUTPUT", repr(output)))
    result = cli("run", "--workers", 1, "--device", "cpu", *flags, "train.py", check=False)
    return result.returncode, result.stdout + result.stderr


def test_init_from_is_refused_if_the_reference_would_not_follow():
    save_base("base")
    save_base("tuned", shift=1)
    status, output = run_dpo("out", "--init-from", "tuned")
    assert status != 0
    assert "TRL took its reference model from the earlier ones" in output


@pytest.mark.slow
def test_new_experiment_does_not_get_the_result_of_the_old():
    save_base("base")
    assert run_dpo("first")[0] == 0
    save_base("base", shift=1)
    status, output = run_dpo("second")
    assert status != 0
    assert "as in transformer.wpe.weight, and had the output_dir first, and it leaves" in output
