"""The built-in models in plain PyTorch.

Each begins with the weights that lockstep-trainer's does from the same seed, and loads what
`lockstep export` writes.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

BYTE_VALUES = 256


class Classifier(nn.Module):
    """The mlp, and with `channels` the cnn, for which `shape` is channels, height and width."""

    def __init__(
        self,
        shape: Sequence[int],
        hidden: Sequence[int],
        channels: Sequence[int] = (),
        classes: int = 10,
        batch_norm: bool = False,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.shape = tuple(shape)
        self.dropout = dropout
        self.convs, self.conv_norms = nn.ModuleList(), nn.ModuleList()
        self.hidden_norms, self.hidden = nn.ModuleList(), nn.ModuleList()
        for count in channels:
            self.convs.append(nn.Conv2d(shape[0], count, 3, padding=1))
            self.conv_norms.append(nn.BatchNorm2d(count) if batch_norm else nn.Identity())
            shape = (count, shape[1] // 2, shape[2] // 2)
        features = math.prod(shape)
        for width in hidden:
            self.hidden.append(nn.Linear(features, width))
            normed = batch_norm and not channels
            self.hidden_norms.append(nn.BatchNorm1d(width) if normed else nn.Identity())
            features = width
        self.head = nn.Linear(features, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = x.reshape(-1, *self.shape)
        for conv, norm in zip(self.convs, self.conv_norms, strict=True):
            # Pooling first gives the same result with less work, as in the built-in trainer.
            x = F.max_pool2d(norm(conv(x)), 2).relu()
        x = x.flatten(1)
        for linear, norm in zip(self.hidden, self.hidden_norms, strict=True):
            x = F.dropout(norm(linear(x)).relu(), self.dropout, self.training)
        scores: Tensor = self.head(x)
        return scores


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.norm1 = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)
        self.norm2 = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)
        self.dropout = dropout

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.norm1(x)).view(x.size(0), x.size(1), 3, self.heads, -1)
        q, k, v = (part.transpose(1, 2) for part in qkv.unbind(2))
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        projected = self.proj(attended.transpose(1, 2).reshape(x.shape))
        x = x + F.dropout(projected, self.dropout, self.training)
        fed: Tensor = self.down(F.gelu(self.up(self.norm2(x))))
        return x + F.dropout(fed, self.dropout, self.training)


class Gpt(nn.Module):
    def __init__(
        self,
        layers: int = 4,
        width: int = 256,
        heads: int = 4,
        context: int = 64,
        dropout: float = 0.0,
        vocab_size: int = BYTE_VALUES,
    ) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocab_size, width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads, dropout) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocab_size)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.blocks(self.tokens(tokens) + self.positions.weight)
        scores: Tensor = self.head(self.norm(x))
        return scores


def default_model(kind: str, seed: int = 0) -> nn.Module:
    """What `model: {kind: KIND}` is, for Fashion-MNIST or text."""
    torch.manual_seed(seed)
    if kind == "gpt":
        return Gpt()
    if kind == "cnn":
        return Classifier((1, 28, 28), hidden=[128], channels=[32, 64])
    return Classifier((784,), hidden=[1024, 1024])


def cross_entropy(scores: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(scores.flatten(0, -2), targets.flatten())
