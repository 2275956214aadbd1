"""Our Trainer beside Transformers' own, both in this process, for one argument after another."""

import copy
import gc
import json
import re
import weakref
from pathlib import Path

import datasets
import numpy as np
import peft
import pytest
import torch
import transformers
import trl
from harness.huggingface import (
    assert_same_log,
    assert_same_weights,
    byte_tokenizer,
    texts,
    tiny_gpt,
)
from torch.utils.data import DataLoader, WeightedRandomSampler

import lockstep
from lockstep.transformers import Trainer, _evaluation

TOKENIZER = byte_tokenizer()
COLLATE = transformers.DataCollatorForLanguageModeling(TOKENIZER, mlm=False)
TRAIN = [TOKENIZER(text) for text in texts(27)]
VALIDATION = [TOKENIZER(text) for text in texts(11, seed=1)]
# Unlike Adam, SGD shows a gradient of the wrong size.
ARGUMENTS = {
    "data_seed": 42,
    "num_train_epochs": 2,
    "per_device_train_batch_size": 2,
    "per_device_eval_batch_size": 4,
    "gradient_accumulation_steps": 3,
    "optim": "sgd",
    "learning_rate": 0.3,
    "max_grad_norm": 0,
    "logging_steps": 2,
    "save_strategy": "no",
    "disable_tqdm": True,
    "use_cpu": True,
}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make(kind=Trainer, arguments=None, model=tiny_gpt, **options):
    folder = "ours" if issubclass(kind, Trainer) else "theirs"
    usual = {"train_dataset": TRAIN, "eval_dataset": VALIDATION, "data_collator": COLLATE}
    args = transformers.TrainingArguments(folder, **ARGUMENTS | (arguments or {}))
    return kind(model(), args, **usual | copy.deepcopy(options))


def train_both(arguments=None, subclass=transformers.Trainer, **options):
    """Checks that both train alike, and returns our trainer and theirs."""
    trainers = []
    for kind in (subclass, type("Elastic", (Trainer, subclass), {})):
        trainers.append(make(kind, arguments, **options))
        trainers[-1].train()
    theirs, ours = trainers
    assert_same_log(ours.state.log_history, theirs.state.log_history)
    assert_same_weights(ours.model, theirs.model)
    assert ours.model.training == theirs.model.training
    return ours, theirs


def summed_loss(outputs, labels, num_items_in_batch):
    logits = outputs.logits[:, :-1].flatten(0, 1)
    total = torch.nn.functional.cross_entropy(logits, labels[:, 1:].flatten(), reduction="sum")
    return total / num_items_in_batch


def scores(outputs):
    labelled = outputs.label_ids != -100
    figures = {"logit": outputs.predictions[labelled].std(), "first": outputs.label_ids[0].sum()}
    if outputs.losses is not None:
        figures |= {"worst": outputs.losses.max(), "inputs": outputs.inputs[-1].sum()}
    return figures


EVALUATING = {"eval_strategy": "steps", "eval_steps": 3}
# An epoch's short last step is cut into other micro-batches, which are padded to other lengths.
WHOLE_STEPS = {"train_dataset": TRAIN[:24]}
CASES = {
    "token weights": ({}, {}),
    "clipping": ({"max_grad_norm": 0.1}, {}),
    "adamw": ({"optim": "adamw_torch", "learning_rate": 1e-3, "weight_decay": 0.1}, {}),
    "cosine": ({"lr_scheduler_type": "cosine", "warmup_steps": 3, "max_steps": 12}, {}),
    "plateau": (
        EVALUATING
        | {
            "lr_scheduler_type": "reduce_lr_on_plateau",
            "lr_scheduler_kwargs": {"mode": "max", "patience": 0},
        },
        {},
    ),
    "part of an epoch": ({"num_train_epochs": 1.5, "logging_strategy": "epoch"}, {}),
    "drop last": ({"dataloader_drop_last": True, "train_sampling_strategy": "sequential"}, {}),
    "no data seed": ({"data_seed": None, "seed": 5, "dataloader_num_workers": 1}, {}),
    "tokens seen": ({"include_num_input_tokens_seen": "non_padding"}, {}),
    "recomputation": ({"gradient_checkpointing": True}, {}),
    "label smoothing": ({"label_smoothing_factor": 0.1}, {}),
    "loss function": ({}, {"compute_loss_func": summed_loss}),
    "metrics": (
        EVALUATING | {"eval_on_start": True, "include_for_metrics": ["inputs", "loss"]},
        {"compute_metrics": scores},
    ),
    "two evaluations": (
        {"eval_strategy": "epoch"},
        {"eval_dataset": {"a": VALIDATION[:5], "b": VALIDATION[5:]}},
    ),
    "streamed evaluation": (
        EVALUATING,
        {
            "eval_dataset": datasets.Dataset.from_list(
                list(map(dict, VALIDATION))
            ).to_iterable_dataset(),
            "compute_metrics": scores,
        },
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_trains_as_transformers_does(case):
    arguments, options = CASES[case]
    ours, _ = train_both(arguments, **WHOLE_STEPS | options)
    assert not torch.allclose(ours.model.lm_head.weight, tiny_gpt().lm_head.weight, atol=1e-3)


@pytest.mark.parametrize("drop_last", [False, True])
def test_short_last_step_has_the_same_samples(drop_last):
    padded = transformers.DataCollatorForLanguageModeling(TOKENIZER, False, pad_to_multiple_of=128)
    train_both({"dataloader_drop_last": drop_last}, data_collator=padded)


def test_stream_is_read_again_until_the_last_step():
    """With one micro-batch in a step there is one lane, which has the stream's own order."""
    stream = datasets.Dataset.from_list(list(map(dict, TRAIN[:7]))).to_iterable_dataset()
    arguments = {"gradient_accumulation_steps": 1, "max_steps": 10, "eval_strategy": "epoch"}
    ours, _ = train_both(arguments, train_dataset=stream)
    assert [e["step"] for e in ours.state.log_history if "eval_loss" in e] == [4, 8, 10]


def test_callback_with_a_state_dict_is_in_the_checkpoint(monkeypatch):
    class Average(transformers.TrainerCallback):
        total = torch.zeros(16)

        def on_step_end(self, args, state, control, model, **_):
            self.total = self.total + model.transformer.ln_f.bias.detach()

        def state_dict(self):
            return {"total": self.total}

        def load_state_dict(self, state):
            self.total = state["total"]

    def train(kind, steps):
        trainer = make(
            kind, {"max_steps": steps, "lr_scheduler_type": "constant"}, callbacks=[Average]
        )
        trainer.train()
        return trainer.pop_callback(Average).total

    train(Trainer, 2)
    monkeypatch.setenv("LOCKSTEP_RESUME_FROM", str(next(Path("checkpoints").iterdir()).resolve()))
    torch.testing.assert_close(train(Trainer, 4), train(transformers.Trainer, 4))


def test_global_batch_replaces_the_accumulation():
    theirs = make(transformers.Trainer, {"gradient_accumulation_steps": 4}, **WHOLE_STEPS)
    theirs.train()
    ours = make(global_batch=8, **WHOLE_STEPS)
    assert ours.train().global_step == 6
    assert_same_weights(ours.model, theirs.model)


@pytest.mark.parametrize("takes_the_count", [True, False])
def test_classifier_whose_loss_is_a_mean_over_samples(takes_the_count):
    def classifier():
        model = transformers.GPT2ForSequenceClassification(tiny_gpt(num_labels=3).config)
        model.accepts_loss_kwargs = takes_the_count
        return model

    data = [dict(sample, label=len(sample["input_ids"]) % 3) for sample in TRAIN[:24]]
    train_both(
        EVALUATING | {"learning_rate": 0.03},
        model=classifier,
        train_dataset=data,
        eval_dataset=data[:7],
        data_collator=transformers.DataCollatorWithPadding(TOKENIZER),
        compute_metrics=lambda out: {"accuracy": np.mean(out[0].argmax(1) == out[1])},
    )


def test_logits_beyond_the_limit_reach_compute_metrics():
    """A batch of these logits has 49 MiB."""
    validation = [TOKENIZER("a long sample " * 9)] * 4 + VALIDATION[:2]
    ours, _ = train_both(
        {"eval_strategy": "steps", "eval_steps": 1, "max_steps": 2},
        model=lambda: tiny_gpt(vocab_size=25_000),
        eval_dataset=validation,
        compute_metrics=scores,
    )
    assert 4 * len(validation[0]["input_ids"]) * 25_000 * 4 > 32 << 20 > _evaluation._BATCH_BYTES
    assert sum("eval_logit" in entry for entry in ours.state.log_history) == 2


class Recorder(transformers.TrainerCallback):
    """Notes every event, and freezes a layer as a step begins."""

    def __init__(self):
        self.events = []

    def __getattribute__(self, name):
        if not name.startswith("on_") or name == "on_substep_end":
            return super().__getattribute__(name)

        def note(args, state, control, model, **_):
            self.events.append((name, state.global_step))
            if name == "on_step_begin":
                model.transformer.wpe.requires_grad_(state.global_step not in (2, 4))

        return note


def test_callbacks_get_the_same_events_in_the_same_order():
    arguments = EVALUATING | {"save_strategy": "epoch", "max_steps": 7}
    ours, theirs = train_both(arguments, callbacks=[Recorder()], **WHOLE_STEPS)
    assert ours.pop_callback(Recorder).events == theirs.pop_callback(Recorder).events


def with_lora():
    config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
    return peft.get_peft_model(tiny_gpt(), config)


@pytest.mark.parametrize("model", [tiny_gpt, with_lora])
def test_early_stop_ends_on_the_best_model(model):
    """The highest loss counts as the best, so that is the first evaluation's."""
    arguments = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps"} | {
        "save_steps": 2,
        "save_total_limit": 1,
        "load_best_model_at_end": True,
        "greater_is_better": True,
    }
    stopping = transformers.EarlyStoppingCallback(2)
    ours, theirs = train_both(arguments, model=model, callbacks=[stopping], **WHOLE_STEPS)
    assert (ours.state.global_step, ours.state.best_model_checkpoint) == (6, "ours/checkpoint-2")
    assert [folder.name for folder in Path("ours").glob("checkpoint-*")] == ["checkpoint-2"]
    assert ours.evaluate()["eval_loss"] == pytest.approx(theirs.state.best_metric)

    ours.save_model("saved")
    if model is with_lora:
        loaded = peft.PeftModel.from_pretrained(tiny_gpt(), "saved")
    else:
        loaded = transformers.AutoModelForCausalLM.from_pretrained("saved")
    assert_same_weights(loaded, theirs.model)


def test_step_without_labels_is_still_evaluated_and_scheduled():
    """Steps 2 and 4 have nothing to predict. Transformers' own loss would be NaN there."""

    def safe_loss(outputs, labels, num_items_in_batch):
        return summed_loss(outputs, labels, max(num_items_in_batch, 1))

    empty = [{"input_ids": [0, 0], "attention_mask": [1, 1]}] * 6
    arguments = {"train_sampling_strategy": "sequential", "eval_strategy": "steps", "eval_steps": 2}
    options = {"train_dataset": TRAIN[:6] + empty + TRAIN[6:12] + empty}
    ours, theirs = (
        make(kind, arguments, compute_loss_func=safe_loss, **options)
        for kind in (Trainer, transformers.Trainer)
    )
    ours.train()
    theirs.train()
    assert_same_weights(ours.model, theirs.model)
    evaluations = [
        [e for e in each.state.log_history if "eval_loss" in e] for each in (ours, theirs)
    ]
    assert_same_log(*evaluations)
    assert len(evaluations[0]) == 4


class TwoPasses(transformers.Trainer):
    """Its second backward pass depends on the gradient of the first, as in adversarial training."""

    def training_step(self, model, inputs, num_items_in_batch=None):
        weight = model.transformer.wpe.weight
        (gradient,) = torch.autograd.grad(model(**inputs).loss, weight)
        loss = super().training_step(model, dict(inputs), num_items_in_batch)
        original = weight.data
        weight.data = original + 0.05 * gradient / gradient.norm()
        super().training_step(model, inputs, num_items_in_batch)
        weight.data = original
        return loss


class OwnSampler(transformers.Trainer):
    def get_train_dataloader(self):
        order = [index % 5 for index in range(18)]
        return DataLoader(self.train_dataset, 2, sampler=order, collate_fn=self.data_collator)


class HalfPrecision(transformers.Trainer):
    """Accelerate ignores fp16 on a CPU. This scale overflows in the first steps."""

    def create_accelerator_and_postprocess(self):
        super().create_accelerator_and_postprocess()
        self.accelerator.native_amp = True
        self.accelerator.scaler = torch.amp.GradScaler("cpu", 2.0**40, backoff_factor=2.0**-16)


@pytest.mark.parametrize("subclass", [TwoPasses, OwnSampler])
def test_subclass_keeps_its_methods(subclass):
    train_both(subclass=subclass, **WHOLE_STEPS)


@pytest.mark.parametrize("extra", [(), (TwoPasses,)])
def test_fp16_skips_the_updates_that_overflow(extra, request):
    # A Run refuses to start beside a GradScaler that is not its own.
    request.addfinalizer(gc.collect)
    gc.collect()
    subclass = type("Half", (HalfPrecision, *extra), {})
    arguments = {"fp16": True, "max_grad_norm": 0.5, "logging_steps": 1}
    trainers = []
    for kind in (subclass, type("Elastic", (Trainer, subclass), {})):
        trainers.append(make(kind, arguments, **WHOLE_STEPS))
        trainers[-1].train()
    theirs, ours = trainers
    assert ours.accelerator.scaler.get_scale() == theirs.accelerator.scaler.get_scale() == 2.0**8
    assert ours.lr_scheduler.last_epoch == theirs.lr_scheduler.last_epoch == 6
    assert_same_weights(ours.model, theirs.model, atol=5e-4)


def test_later_leader_trains_on_if_its_tracker_cannot_start(monkeypatch, capsys):
    """This process stops leading after step 1, and leads again after step 2."""

    class Unreachable(transformers.integrations.TensorBoardCallback):
        def on_train_begin(self, args, state, control, **_):
            if state.global_step >= fails_from:
                raise ConnectionError("no route")

    trainer, fails_from = make(callbacks=[Unreachable]), 0
    with pytest.raises(ConnectionError):
        trainer.train()
    trainer, fails_from = make(callbacks=[Unreachable]), 1
    monkeypatch.setattr(
        lockstep.Run, "is_leader", property(lambda _: trainer.state.global_step != 1)
    )
    assert trainer.train().global_step == 10
    assert "Unreachable cannot start" in capsys.readouterr().err


def test_trained_model_can_be_freed():
    trainer = make()
    trainer.train()
    model = weakref.ref(trainer.model)
    del trainer
    gc.collect()
    assert model() is None


def test_group_by_length_keeps_neighbours_in_one_micro_batch():
    """Half of these samples are long, and the sampler sorts runs of two steps by length."""
    data = [{"input_ids": [5] * length} for length in [3, 40] * 24]
    grouping = {"train_sampling_strategy": "group_by_length", "num_train_epochs": 1}
    trainer = make(arguments=grouping, train_dataset=data)
    mixed = []
    trainer.model.register_forward_pre_hook(
        lambda _, __, inputs: mixed.append(not inputs["attention_mask"].all()), with_kwargs=True
    )
    trainer.train()
    # Only the boundary within each of the four runs can mix lengths, apart from the warm-up.
    assert len(mixed) >= 24
    assert sum(mixed[-24:]) <= 4


def test_weighted_sampler_has_an_order_for_each_epoch():
    class Weighted(Trainer):
        def _get_train_sampler(self, dataset=None):
            return WeightedRandomSampler([1] * 20 + [0] * 7, 12, replacement=False)

    seen = []
    trainer = make(Weighted)
    trainer.data_collator = lambda samples: seen.extend(samples) or COLLATE(samples)
    assert trainer.train().global_step == 4
    drawn = {str(sample["input_ids"]) for sample in seen}
    assert len(drawn) > 12
    assert drawn <= {str(sample["input_ids"]) for sample in TRAIN[:20]}


@pytest.mark.parametrize("ours_first", [True, False])
def test_sft_trainer_logs_and_trains_the_same(ours_first):
    bases = (Trainer, trl.SFTTrainer) if ours_first else (trl.SFTTrainer, Trainer)
    # TRL logs a plain mean of each micro-batch's accuracy, so the lengths are equal here.
    data = datasets.Dataset.from_dict({"text": [text * 9 for text in texts(24)]})
    settings = ARGUMENTS | EVALUATING | {"bf16": False, "max_length": 24}
    trainers = []
    for kind in (trl.SFTTrainer, type("Elastic", bases, {})):
        trainers.append(
            kind(
                tiny_gpt(),
                trl.SFTConfig("out", **settings),
                train_dataset=data,
                eval_dataset=data.select(range(6)),
                processing_class=TOKENIZER,
                peft_config=peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True),
            )
        )
        trainers[-1].train()
    theirs, ours = trainers
    assert "eval_mean_token_accuracy" in json.dumps(ours.state.log_history)
    assert_same_log(ours.state.log_history, theirs.state.log_history)
    assert_same_weights(ours.model, theirs.model)


def test_dpo_trainer_logs_and_trains_the_same():
    pairs = {"prompt": texts(12), "chosen": texts(12, seed=1), "rejected": texts(12, seed=2)}
    ours, theirs = (
        kind(
            tiny_gpt(n_positions=512),
            tiny_gpt(n_positions=512),
            trl.DPOConfig("out", **ARGUMENTS | EVALUATING | {"bf16": False, "learning_rate": 0.01}),
            train_dataset=datasets.Dataset.from_dict(pairs),
            eval_dataset=datasets.Dataset.from_dict(pairs).select(range(6)),
            processing_class=TOKENIZER,
        )
        for kind in (type("Elastic", (Trainer, trl.DPOTrainer), {}), trl.DPOTrainer)
    )
    ours.train()
    theirs.train()
    assert_same_log(ours.state.log_history, theirs.state.log_history)
    assert_same_weights(ours.model, theirs.model)


def test_seq2seq_trainer_generates_for_compute_metrics():
    shape = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(
        vocab_size=384, dropout_rate=0.0, decoder_start_token_id=0, **shape
    )
    data = [TOKENIZER(text, text_target=text[:9]) for text in texts(12)]
    settings = ARGUMENTS | EVALUATING | {"predict_with_generate": True, "generation_max_length": 5}
    trainers = []
    for bases in ((transformers.Seq2SeqTrainer,), (Trainer, transformers.Seq2SeqTrainer)):
        torch.manual_seed(0)
        trainers.append(
            type("Seq2Seq", bases, {})(
                transformers.T5ForConditionalGeneration(config),
                transformers.Seq2SeqTrainingArguments("out", **settings | {"learning_rate": 0.03}),
                transformers.DataCollatorForSeq2Seq(TOKENIZER),
                data,
                data[:8],
                compute_metrics=lambda outputs: {"generated": outputs.predictions.sum()},
            )
        )
        trainers[-1].train()
    theirs, ours = trainers
    assert "eval_generated" in json.dumps(ours.state.log_history)
    assert_same_log(ours.state.log_history, theirs.state.log_history)
    assert_same_weights(ours.model, theirs.model)


@pytest.mark.parametrize(
    ("setting", "atol"),
    [("bf16", 2e-3), pytest.param("torch_compile", 2e-5, marks=pytest.mark.slow)],
)
def test_accelerate_still_prepares_the_model(setting, atol):
    kinds = (Trainer, transformers.Trainer)
    ours, theirs = (make(kind, EVALUATING | {setting: True}, **WHOLE_STEPS) for kind in kinds)
    seen = set()
    if setting == "bf16":
        ours.model.lm_head.register_forward_hook(lambda _, __, logits: seen.add(logits.dtype))
    ours.train()
    theirs.train()
    assert seen == {torch.bfloat16} or hasattr(ours.model_wrapped, "_orig_mod")
    assert_same_weights(ours.model, theirs.model, atol)


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ({"auto_find_batch_size": True}, "auto_find_batch_size"),
        ({"average_tokens_across_devices": False}, "average_tokens_across_devices"),
        ({"enable_jit_checkpoint": True}, "enable_jit_checkpoint"),
        ({"save_on_each_node": True}, "save_on_each_node"),
        ({"fsdp": True}, "fsdp"),
        ({"accelerator_config": {"split_batches": True}}, "split_batches"),
        ({"optim": "lomo"}, "optim=lomo"),
        ({"optim": "galore_adamw"}, "optim=galore_adamw"),
        ({"train_sampling_strategy": "batch_rebalance"}, "batch_rebalance"),
    ],
)
def test_argument_is_refused_by_name(arguments, name):
    with pytest.raises(lockstep.Error, match=name):
        make(arguments=arguments).train()


@pytest.mark.parametrize("size", [0, -2, 5])
def test_global_batch_must_be_whole_micro_batches(size):
    with pytest.raises(lockstep.Error, match=f"global_batch is {size}, .* multiple of per_device"):
        make(global_batch=size).train()


def test_code_that_would_be_ignored_is_refused():
    class OwnBatches(Trainer):
        def get_batch_samples(self, *_):
            raise NotImplementedError

    class ShortEpochs(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_epoch_stop = True

    class Unseeded(Trainer):
        def _get_train_sampler(self, dataset=None):
            class Sampler(list):
                def __iter__(self):
                    return iter(np.random.default_rng().permutation(len(self)).tolist())

            return Sampler(range(len(TRAIN)))

    with pytest.raises(lockstep.Error, match="OwnBatches overrides get_batch_samples"):
        make(OwnBatches)
    with pytest.raises(lockstep.Error, match="should_epoch_stop"):
        make(callbacks=[ShortEpochs()]).train()
    with pytest.raises(lockstep.Error, match="Sampler gives another order each time"):
        make(Unseeded).train()
    with pytest.raises(lockstep.Error, match="hyperparameter_search"):
        make().hyperparameter_search(n_trials=2)


def test_rank_of_torchrun_is_refused(monkeypatch):
    args = transformers.TrainingArguments("ours", use_cpu=True)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(lockstep.Error, match="`lockstep run` in place of torchrun"):
        Trainer(tiny_gpt(), args)


def test_resume_from_checkpoint_never_starts_over_silently():
    saving = {"save_strategy": "epoch", "num_train_epochs": 1}
    make(arguments=saving).train(resume_from_checkpoint=True)
    with pytest.raises(lockstep.Error, match=r"checkpoint-5, but .* set LOCKSTEP_RESUME_FROM"):
        make().train(resume_from_checkpoint=True)

    make(transformers.Trainer, saving).train()
    Path("theirs/checkpoint-5").rename("ours/checkpoint-9")
    for request in (True, "ours/checkpoint-9", "elsewhere/checkpoint-9"):
        with pytest.raises(lockstep.Error, match=re.escape("checkpoint-9, but a job resumes only")):
            make().train(resume_from_checkpoint=request)
