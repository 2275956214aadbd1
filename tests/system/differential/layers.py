"""Layers from four features to four, each of which does something that real models do."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

WIDTH = 4
ROWS = 12


class Plain(nn.Module):
    """`gain` is a setting, and `offset` a tensor that a loop may add."""

    def __init__(self, gain=1.0):
        super().__init__()
        self.gain = gain
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, tokens):
        inner = self.transform(x.to(self.linear.bias.dtype), tokens)
        return x + self.gain * inner.tanh().to(x.dtype) + getattr(self, "offset", 0)

    def transform(self, x, tokens):
        return self.linear(x)


class Frozen(Plain):
    def __init__(self):
        super().__init__()
        self.requires_grad_(False)


class Float32(Plain):
    def __init__(self):
        super().__init__()
        self.float()


class Tied(Plain):
    def __init__(self):
        super().__init__()
        self.again = nn.Linear(WIDTH, WIDTH)
        self.again.weight = self.linear.weight

    def transform(self, x, tokens):
        return self.again(self.linear(x).tanh())


class BatchNorm(Plain):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(WIDTH, eps=0.1)

    def transform(self, x, tokens):
        return self.norm(self.linear(x)) + self.norm.running_mean.clone()


class WeightNorm(Plain):
    def __init__(self):
        super().__init__()
        self.normed = parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH))

    def transform(self, x, tokens):
        return self.normed(self.linear(x))


class SpectralNorm(WeightNorm):
    def __init__(self):
        super().__init__()
        self.normed = parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH))


class Gated(Plain):
    """Many micro-batches leave its expert out."""

    def __init__(self):
        super().__init__()
        self.expert = nn.Linear(WIDTH, WIDTH)

    def transform(self, x, tokens):
        return self.expert(x) if tokens[0] < 3 else self.linear(x)


class Checkpointed(Plain):
    def transform(self, x, tokens):
        return checkpoint(self.linear, x, use_reentrant=False)


class Teacher(Plain):
    """The forward pass moves a frozen copy towards the student."""

    def __init__(self):
        super().__init__()
        self.student = nn.Linear(WIDTH, WIDTH)
        nn.init.zeros_(self.student.bias)
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)

    def transform(self, x, tokens):
        for name in ("weight", "bias"):
            self.follow(getattr(self.teacher, name), getattr(self.student, name))
        return self.student(x) - 0.5 * self.teacher(self.linear(x))

    @torch.no_grad()
    def follow(self, teacher, student):
        teacher.lerp_(student, 0.25)


class TeacherThroughData(Teacher):
    def follow(self, teacher, student):
        teacher.data.mul_(0.5).add_(student.data, alpha=0.5)


class TeacherByAssignment(Teacher):
    def follow(self, teacher, student):
        teacher.data = 0.75 * teacher.data + 0.25 * student.data


class UnsavedProjection(Plain):
    def __init__(self):
        super().__init__()
        self.register_buffer("projection", torch.randn(WIDTH, WIDTH) / 2, persistent=False)

    def transform(self, x, tokens):
        return self.linear(x @ self.projection)


class UnsavedMean(Plain):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(WIDTH), persistent=False)

    def transform(self, x, tokens):
        self.mean = self.mean.lerp(x.detach().mean(0), 0.5)
        return self.linear(x - self.mean)


class GrowingCache(Plain):
    """Its table is as long as the largest token that this process has seen."""

    def __init__(self):
        super().__init__()
        self.register_buffer("cache", torch.zeros(0), persistent=False)

    def transform(self, x, tokens):
        if len(self.cache) <= tokens.max():
            self.cache = torch.arange(tokens.max() + 1).to(x) / 16
        return self.linear(x) + self.cache[tokens, None]


class Observer(Plain):
    """Its buffer takes its shape in the first pass, as in quantisation-aware training."""

    def __init__(self):
        super().__init__()
        self.register_buffer("peak", torch.zeros(0))

    def transform(self, x, tokens):
        peak = x.detach().abs().amax(0)
        if self.peak.numel() == 0:
            self.peak.resize_(WIDTH).copy_(peak)
        self.peak.lerp_(peak, 0.25)
        return self.linear(x / (1 + self.peak))


class LateBuffer(Plain):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", None)

    def transform(self, x, tokens):
        mean = x.detach().mean(0)
        self.centre = mean if self.centre is None else (self.centre + mean) / 2
        return self.linear(x - self.centre)


class SparseEmbedding(Plain):
    """The odd tokens' rows have gradients of 0, and the padding's has none."""

    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(ROWS, WIDTH))

    def transform(self, x, tokens):
        rows = F.embedding(tokens, self.table, padding_idx=0, sparse=True)
        return self.linear(x) + rows * (tokens[:, None] % 2 - 1)


class RenormedEmbedding(Plain):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(ROWS, WIDTH, max_norm=1.0)

    def transform(self, x, tokens):
        return self.linear(x) + self.embedding(tokens)


def squash(gradient):
    return 0.05 * (20 * gradient).tanh()


class ParameterHook(Plain):
    def __init__(self):
        super().__init__()
        self.linear.bias.register_hook(squash)


class AccumulationHook(Plain):
    def __init__(self):
        super().__init__()
        self.linear.bias.register_post_accumulate_grad_hook(self.squash_in_place)

    @staticmethod
    def squash_in_place(parameter):
        parameter.grad.copy_(squash(parameter.grad))


class ActivationHook(Plain):
    def transform(self, x, tokens):
        hidden = self.linear(x)
        if hidden.requires_grad:
            hidden.register_hook(squash)
        return hidden


class Squash(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.clone()

    @staticmethod
    def backward(_, gradient):
        return squash(gradient)


class CustomFunction(Plain):
    def transform(self, x, tokens):
        return Squash.apply(self.linear(x))


LAYERS = {
    name: kind
    for name, kind in dict(globals()).items()
    if isinstance(kind, type) and issubclass(kind, Plain)
}
# A backward pass through several micro-batches at once would not give these the gradients or the
# parameters that each micro-batch sees by itself.
NEED_OWN_BACKWARD = {"AccumulationHook", "ParameterHook", "RenormedEmbedding"} | {
    name for name, kind in LAYERS.items() if issubclass(kind, Teacher)
}
