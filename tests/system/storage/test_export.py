"""An export loads with PyTorch's and safetensors' own functions."""

import runpy
import textwrap
from pathlib import Path
from typing import Any

import pytest
import safetensors.torch
import torch
from harness import scripts
from harness.cli import lockstep

MODEL = """
    import torch
    from torch import nn

    TYPES = "uint16 uint32 uint64 float8_e4m3fn float8_e5m2 bfloat16 complex64 bool int8".split()

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.tokens = nn.Embedding(5, 4)
            self.norms = nn.Sequential(nn.LayerNorm(4), nn.LayerNorm(4)).requires_grad_(False)
            self.head = nn.Linear(4, 5, bias=False)
            self.head.weight = self.tokens.weight
            self.register_buffer("table", torch.rand(3, 2))
            self.register_buffer("row", self.table[1])
            self.register_buffer("empty", torch.zeros(2, 0))
            self.register_buffer("scalar", torch.rand(()))
            for name in TYPES:
                self.register_buffer("é_" + name, (torch.rand(2, 3) * 9).to(getattr(torch, name)))

        def forward(self, ids):
            return self.head(self.norms(self.tokens(ids)))
    """


@pytest.fixture(scope="module")
def folder(tmp_path_factory: pytest.TempPathFactory) -> Path:
    path = tmp_path_factory.mktemp("export")
    (path / "net.py").write_text(textwrap.dedent(MODEL))
    body = """
        model = Net()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        run = lockstep.Run(model, optimizer, torch.arange(5), global_batch=5, num_workers=0)
        for _ in run.steps(loss, max_steps=2):
            optimizer.step()
        torch.save(model.state_dict(), "expected.pt")
        """
    (path / "train.py").write_text(scripts.PRELUDE + textwrap.dedent(MODEL) + textwrap.dedent(body))
    assert scripts.run(path, 1, "train.py").finished["state"] == "succeeded"
    return path


def described(state: dict[str, Any]) -> dict[str, object]:
    return {name: (tensor.dtype, tensor.shape, tensor.tolist()) for name, tensor in state.items()}


def test_safetensors_has_tied_tensors_once_under_their_first_name(folder: Path) -> None:
    lockstep("export", folder / "out", folder / "model.safetensors")
    model = runpy.run_path(str(folder / "net.py"))["Net"]()
    safetensors.torch.load_model(model, folder / "model.safetensors")
    expected = torch.load(folder / "expected.pt")
    assert described(model.state_dict()) == described(expected)
    stored = safetensors.torch.load_file(folder / "model.safetensors")
    assert expected.keys() - stored.keys() == {"head.weight", "row"}


def test_pt_has_every_name_and_type(folder: Path) -> None:
    lockstep("export", folder / "out", folder / "model.pt")
    expected = described(torch.load(folder / "expected.pt"))
    assert described(torch.load(folder / "model.pt")) == expected
    assert described(torch.load(folder / "model.pt", mmap=True)) == expected
