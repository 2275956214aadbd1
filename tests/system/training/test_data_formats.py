"""The built-in trainer reads data as NumPy users save it, or names what keeps it from that."""

import bz2
import json
import lzma
import zipfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pytest
from harness.cli import lockstep, refusal, run
from harness.jobs import write_job

CNN = {"kind": "cnn", "channels": [2], "hidden": [4], "classes": 4}
GPT = {"kind": "gpt", "layers": 1, "width": 8, "heads": 2, "context": 8}
RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.integers(0, 256, (24, 3, 8, 6), dtype=np.uint8)
LABELS = RANDOM.integers(0, 4, 24)
TOKENS = RANDOM.integers(0, 1000, 24 * 8 + 1, dtype=np.uint16)


def image_job(folder: Path, inputs: str = "x.npy", targets: str = "y.npy", **data: object) -> Path:
    np.save(folder / "x.npy", IMAGES)
    np.save(folder / "y.npy", LABELS)
    return write_job(
        folder, model=CNN, data={"train": {"inputs": inputs, "targets": targets}, **data}
    )


def text_job(folder: Path, text: str, **model: int) -> Path:
    return write_job(folder, model=GPT | model, data={"train": {"text": text}}, epochs=1)


def weights_hash(job: Path) -> str:
    return str(run(job, 1, "--fresh").finished["weights_hash"])


def test_keras_archive_of_channels_last_images_and_one_hot_labels(tmp_path: Path) -> None:
    arrays = {"x_train": IMAGES.transpose(0, 2, 3, 1), "y_train": np.eye(4, dtype="f4")[LABELS]}
    np.savez_compressed(tmp_path / "set.npz", **arrays)
    expected = weights_hash(image_job(tmp_path))
    assert weights_hash(image_job(tmp_path, "set.npz/x_train", "set.npz/y_train")) == expected


def test_plain_archives_with_and_without_zip64(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    np.savez(tmp_path / "y.npz", LABELS)
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 10)
    np.savez(tmp_path / "x.npz", first=LABELS, x=IMAGES)
    assert weights_hash(image_job(tmp_path, "x.npz/x", "y.npz")) == weights_hash(
        image_job(tmp_path)
    )


def test_layout_is_read_off_the_shape_or_asked_for(tmp_path: Path) -> None:
    bands = RANDOM.normal(size=(24, 6, 8, 8))
    for name, array in {"rgb": IMAGES, "bands": bands}.items():
        np.save(tmp_path / f"{name}-last.npy", array.transpose(0, 2, 3, 1).copy())
    np.save(tmp_path / "bands.npy", bands)
    assert weights_hash(image_job(tmp_path, "rgb-last.npy")) == weights_hash(image_job(tmp_path))
    assert "set data.channels_last" in refusal("run", image_job(tmp_path, "bands-last.npy"))
    expected = weights_hash(image_job(tmp_path, "bands.npy"))
    assert weights_hash(image_job(tmp_path, "bands-last.npy", channels_last=True)) == expected


def test_token_ids_give_pytorchs_loss(tmp_path: Path) -> None:
    import torch
    from reference_models import Gpt

    np.save(tmp_path / "tokens.npy", TOKENS)
    line = refusal("run", text_job(tmp_path, "tokens.npy"))
    assert f"token ids up to {TOKENS.max()}" in line
    assert "set model.vocab_size" in line
    events = run(text_job(tmp_path, "tokens.npy", vocab_size=1000), 1)

    torch.manual_seed(0)
    model = Gpt(layers=1, width=8, heads=2, context=8, vocab_size=1000)
    ids = torch.from_numpy(TOKENS.astype(np.int64))
    loss = torch.nn.functional.cross_entropy(model(ids[:-1].view(24, 8)).flatten(0, 1), ids[1:])
    assert events.values("step", "loss") == [pytest.approx(loss.item(), rel=1e-5)]


def test_soft_labels_give_pytorchs_loss_and_accuracy(tmp_path: Path) -> None:
    import torch
    from reference_models import Classifier

    soft = 0.8 * np.eye(4, dtype="f4")[LABELS] + 0.05
    np.save(tmp_path / "soft.npy", soft)
    files = {"inputs": "x.npy", "targets": "soft.npy"}
    events = run(image_job(tmp_path, **files, eval=files), 1)
    lockstep("export", tmp_path / "out", tmp_path / "model.pt")

    model = Classifier((3, 8, 6), channels=[2], hidden=[4], classes=4)
    model.load_state_dict(torch.load(tmp_path / "model.pt"))
    scores = model(torch.from_numpy(IMAGES) / 255)
    loss = torch.nn.functional.cross_entropy(scores, torch.from_numpy(soft))
    assert events.of("epoch")[-1]["eval"] == {
        "samples": 24,
        "loss": pytest.approx(loss.item(), rel=1e-5),
        "accuracy": pytest.approx((scores.argmax(1).numpy() == LABELS).mean()),
    }


def archive(path: Path, *names: str) -> None:
    with zipfile.ZipFile(path, "w") as file:
        for name in names:
            file.writestr(name, "some text " * 100)


def damaged_npz(path: Path) -> None:
    with path.open("wb") as file:
        np.savez(file, TOKENS)
    path.write_bytes(path.read_bytes().replace(TOKENS[:4].tobytes(), bytes(8)))


@pytest.mark.parametrize(
    ("write", "complaint"),
    [
        (lambda p: p.write_bytes(bz2.compress(TOKENS.tobytes())), "bzip2; unpack it"),
        (lambda p: p.write_bytes(lzma.compress(TOKENS.tobytes())), "xz; unpack it"),
        (lambda p: archive(p, "book.txt"), "without NumPy arrays; unpack it"),
        (lambda p: archive(p, "tokens/data.pkl"), "written by torch.save"),
        (lambda p: archive(p, "a.npy", "b.npy"), "arrays a, b; name one of them, as in text/a"),
        (damaged_npz, "fails its checksum"),
        (TOKENS.tofile, "numpy.fromfile"),
    ],
)
def test_what_is_no_text_is_named(
    tmp_path: Path, write: Callable[[Path], object], complaint: str
) -> None:
    write(tmp_path / "text")
    assert complaint in refusal("run", text_job(tmp_path, "text", vocab_size=1000))


def test_job_whose_every_step_is_skipped_fails_each_time(tmp_path: Path) -> None:
    job = image_job(tmp_path, "nan.npy")
    np.save(tmp_path / "nan.npy", np.where(np.arange(24)[:, None, None, None] == 5, np.nan, IMAGES))
    for _ in range(2):
        result = lockstep("run", job, "--json", "--set", "checkpoint.every_steps=1", check=False)
        error = json.loads(result.stdout.splitlines()[-1]).get("error", "")
        assert "all 2 steps up to step 2 were skipped" in error
        assert "sample 5 of" in result.stderr
