"""A Trainer that resumes with another rate and batch size, beside a plain PyTorch loop."""

import pytest
import torch
import transformers
from harness.huggingface import assert_same_weights, byte_tokenizer, texts, tiny_gpt
from harness.jobs import contents

import lockstep
from lockstep.transformers import Trainer

TOKENIZER = byte_tokenizer()
COLLATE = transformers.DataCollatorForLanguageModeling(TOKENIZER, mlm=False)
TRAIN = [TOKENIZER(text) for text in texts(24)]


class StopsAtThree(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_training_stop |= state.global_step == 3


def summed_loss(outputs, labels, num_items_in_batch):
    logits = outputs.logits[:, :-1].flatten(0, 1)
    total = torch.nn.functional.cross_entropy(logits, labels[:, 1:].flatten(), reduction="sum")
    return total / num_items_in_batch


def train(lr, global_batch, arguments):
    args = transformers.TrainingArguments(
        "out",
        **arguments,
        per_device_train_batch_size=2,
        train_sampling_strategy="sequential",
        optim="sgd",
        learning_rate=lr,
        max_grad_norm=0,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
    )
    trainer = Trainer(
        tiny_gpt(),
        args,
        train_dataset=TRAIN,
        data_collator=COLLATE,
        compute_loss_func=summed_loss,
        callbacks=[StopsAtThree()],
        global_batch=global_batch,
    )
    trainer.train()
    return trainer


@pytest.mark.parametrize(
    ("length", "size", "steps"),
    [
        ({"num_train_epochs": 2}, 2, 21),
        ({"num_train_epochs": 2}, 12, 6),
        ({"max_steps": 12}, 2, 12),
    ],
    ids=str,
)
def test_linear_schedule_ends_with_the_job(tmp_path, monkeypatch, length, size, steps):
    monkeypatch.chdir(tmp_path)
    train(0.3, 4, length)
    monkeypatch.setenv("LOCKSTEP_RESUME_FROM", str(next(tmp_path.glob("checkpoints/*"))))
    with pytest.raises(lockstep.Error, match=f"global_batch is {size}, not 4"):
        train(0.1, size, length)
    monkeypatch.setenv("LOCKSTEP_ALLOW_CHANGES", "1")
    trainer = train(0.1, size, length)

    model = tiny_gpt().train()
    optimizer = torch.optim.SGD(model.parameters())
    rates, epochs, used = [], [], 0
    for step in range(steps):
        lr, count = (0.3, 4) if step < 3 else (0.1, size)
        rates.append(lr * (1 - (step / 12 if "max_steps" in length else used / 48)))
        batch = COLLATE(TRAIN[used % 24 :][:count])
        used += count
        epochs.append(used / 24)
        labels = batch.pop("labels")
        optimizer.param_groups[0]["lr"] = rates[-1]
        optimizer.zero_grad()
        summed_loss(model(**batch), labels, (labels != -100).sum()).backward()
        optimizer.step()
    log = [entry for entry in trainer.state.log_history if "learning_rate" in entry]
    assert [entry["learning_rate"] for entry in log] == pytest.approx(rates)
    assert [entry["epoch"] for entry in log] == pytest.approx(epochs)
    assert_same_weights(trainer.model, model)


def test_resume_without_a_worker_leaves_the_tracked_run_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arguments = {"max_steps": 5, "report_to": "tensorboard"}
    train(0.3, 4, arguments)
    (first,) = (tmp_path / "out/runs").iterdir()
    logged = contents(first)
    monkeypatch.setenv("LOCKSTEP_RESUME_FROM", str(next(tmp_path.glob("checkpoints/*"))))
    assert train(0.3, 4, arguments | {"max_steps": 6}).state.global_step == 6
    assert contents(first) == logged
    assert len(list((tmp_path / "out/runs").iterdir())) == 2
