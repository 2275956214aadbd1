"""A training program that follows from a plan, and the plan that follows from a seed."""

import dataclasses
import itertools
import os
import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune

from .layers import LAYERS, NEED_OWN_BACKWARD, ROWS, WIDTH, Plain

STEPS_PER_EPOCH = 3
OPTIMIZERS = {
    "sgd": lambda groups: torch.optim.SGD(groups, 0.05),
    "momentum": lambda groups: torch.optim.SGD(groups, 0.02, momentum=0.9, weight_decay=0.01),
    "adamw": lambda groups: torch.optim.AdamW(groups, 0.02, eps=0.01),
    "rmsprop": lambda groups: torch.optim.RMSprop(groups, 0.005, eps=0.01),
}
WEIGHTS = ["samples", "number", "tensor"]
IN_LOSS = ["backward", "gan"]
IN_BODY = ["clip", "assign_grad", "average", "schedule", "evaluate", "save", "save_on_leader"]
BETWEEN_EPOCHS = [
    "cast_and_back",
    "cast",
    "transpose",
    "freeze",
    "unfreeze",
    "replace_head",
    "add_parameter",
    "add_buffer",
    "prune",
    "tie",
    "change_setting",
    "drop_bias",
]
# These have no right answer, and a part of the message that must say so.
REFUSALS = {
    "step_in_loss": "only the step's body has the whole gradient",
    "add_module": "cannot be sent code",
}


@dataclasses.dataclass
class Plan:
    seed: int = 0
    layers: list[str] = dataclasses.field(default_factory=lambda: ["Plain"])
    """Each process registers them in an order of its own if `any_order`."""
    any_order: bool = False
    optimizer: str = "momentum"
    weight: str = "samples"
    in_loss: list[str] = dataclasses.field(default_factory=list)
    in_body: list[str] = dataclasses.field(default_factory=list)
    between_epochs: list[tuple[int, str, int]] = dataclasses.field(default_factory=list)
    """After which epoch, what, and to which layer."""
    epochs: int = 3
    micro_batches: int = 3
    micro_batch: int = 4
    missing_samples: int = 0
    """From each epoch's last step."""
    shards: list[int] = dataclasses.field(default_factory=list)
    """With these sizes, the data is a stream. It has one shard, or as many for each lane."""
    num_workers: int = 0
    earlier_passes: int = 0
    features: bool = False
    """The loss is over the features of the whole step."""
    scaler: bool = False
    reproducible: bool = False
    kills: list[tuple[int, str, str]] = dataclasses.field(default_factory=list)
    """In which step, where, and whom: "leader", "other" or "all".

    The places are "forward" (of the last pass), "update", "global_loss", "body" and "epoch_end".
    """

    @classmethod
    def draw(cls, seed):
        chance = random.Random(seed)

        def some(options, odds):
            return [option for option in options if chance.random() < odds]

        plan = cls(
            seed=seed,
            layers=chance.choices(sorted(LAYERS), k=chance.randint(1, 4)),
            any_order=chance.random() < 0.5,
            optimizer=chance.choice(sorted(OPTIMIZERS)),
            weight=chance.choice(WEIGHTS),
            in_loss=some(IN_LOSS, 0.2) + some(["step_in_loss"], 0.02),
            in_body=some(IN_BODY, 0.25),
            epochs=chance.randint(2, 4),
            micro_batches=chance.randint(1, 5),
            micro_batch=chance.randint(3, 5),
            reproducible=chance.random() < 0.5,
        )
        plan.missing_samples = chance.choice([0, chance.randint(1, plan.micro_batches)])
        for change in some(BETWEEN_EPOCHS, 0.15) + some(["add_module"], 0.03):
            epoch, layer = chance.randrange(plan.epochs - 1), chance.randrange(len(plan.layers))
            plan.between_epochs.append((epoch, change, layer))
        plan.earlier_passes = chance.choice([0, 0, 0, 1, 2])
        plan.scaler = chance.random() < 0.2 and not plan.in_loss
        plan.features = (
            chance.random() < 0.3 and not plan.in_loss and NEED_OWN_BACKWARD.isdisjoint(plan.layers)
        )
        steps = chance.sample(range(1, plan.epochs * STEPS_PER_EPOCH + 1), chance.randint(0, 2))
        for step in sorted(steps):
            places = ["forward", "body"] + ["epoch_end"] * (step % STEPS_PER_EPOCH == 0)
            places += ["update"] * plan.earlier_passes + ["global_loss"] * plan.features
            plan.kills.append(
                (step, chance.choice(places), chance.choice(["leader", "other", "all"]))
            )
        if chance.random() < 0.3:
            plan.shards, plan.num_workers = plan._draw_shards(chance), chance.choice([0, 0, 1])
        return plan

    def _draw_shards(self, chance):
        """One lane fills an epoch's steps. The others may end early, or have nothing at all."""
        if chance.random() < 0.25:
            return [STEPS_PER_EPOCH * self.global_batch - self.missing_samples]
        longest, per_lane = STEPS_PER_EPOCH * self.micro_batch, chance.randint(1, 3)
        # BatchNorm refuses a single sample.
        lengths = [length for length in range(longest + 1) if length % self.micro_batch != 1]
        lanes = []
        for length in [longest, *chance.choices(lengths, k=self.micro_batches - 1)]:
            cuts = sorted(chance.choices(range(length + 1), k=per_lane - 1))
            lanes.append([end - begin for begin, end in itertools.pairwise([0, *cuts, length])])
        chance.shuffle(lanes)
        return [size for sizes in zip(*lanes, strict=True) for size in sizes]

    @property
    def global_batch(self):
        return self.micro_batches * self.micro_batch

    @property
    def refusals(self):
        used = {*self.in_loss, *(change for _, change, _ in self.between_epochs)}
        return [message for cause, message in REFUSALS.items() if cause in used]


class Model(nn.Module):
    def __init__(self, plan):
        super().__init__()
        layers = [(f"layer{index}", LAYERS[kind]()) for index, kind in enumerate(plan.layers)]
        layers += [("head", nn.Linear(WIDTH, 1)), ("critic", nn.Linear(WIDTH, 1))]
        if plan.any_order:
            random.Random(os.getpid()).shuffle(layers)
        for name, layer in layers:
            self.add_module(name, layer)

    def forward(self, x, tokens):
        for name, layer in sorted(self.named_children()):
            if name.startswith("layer"):
                x = layer(x, tokens)
        return x


class Stream:
    def __init__(self, data, sizes):
        self.data = data
        cuts = itertools.accumulate(sizes, initial=0)
        self.shards = list(itertools.starmap(range, itertools.pairwise(cuts)))

    def read_shard(self, indices):
        return (self.data[index] for index in indices)


class Program:
    """All of it but the loop. The default type must be float64."""

    def __init__(self, plan, device="cpu"):
        self.plan, self.device = plan, device
        torch.manual_seed(plan.seed)
        samples = sum(plan.shards) or STEPS_PER_EPOCH * plan.global_batch - plan.missing_samples
        x = torch.randn(samples, WIDTH)
        self.data = torch.utils.data.TensorDataset(
            x, torch.randint(ROWS, (samples,)), x.prod(1, keepdim=True).tanh()
        )
        self.model = Model(plan).to(device)
        named = sorted(self.model.named_parameters())
        self.optimizer = OPTIMIZERS[plan.optimizer]([p for n, p in named if "table" not in n])
        self.state = {}
        if tables := [parameter for name, parameter in named if "table" in name]:
            self.state["sparse"] = torch.optim.SparseAdam(tables, 0.05, eps=0.01)
        if "schedule" in plan.in_body:
            self.state["schedule"] = torch.optim.lr_scheduler.StepLR(self.optimizer, 2, 0.8)
        self.scaler = torch.amp.GradScaler(
            torch.device(device).type, init_scale=2, growth_interval=4, enabled=plan.scaler
        )
        self.state["scaler"] = self.scaler
        self.values = {}

    def loss(self, batch):
        """Returns the loss and its weight, which is None for the number of samples."""
        (x, tokens, target), model = batch, self.model
        features = model(x, tokens)
        if torch.is_grad_enabled():
            self._train_critic(features, x)
        loss = F.mse_loss(model.head(features), target)
        if "gan" in self.plan.in_loss:
            model.critic.requires_grad_(False)
            loss = loss + F.softplus(-model.critic(features)).mean()
            model.critic.requires_grad_(True)
        weight = (tokens % 3 == 0).sum()
        return loss, {"samples": None, "number": int(weight), "tensor": weight}[self.plan.weight]

    def features(self, batch):
        x, tokens, target = batch
        return {"hidden": self.model(x, tokens), "tokens": tokens, "target": target}

    def global_loss(self, features):
        """Each sample's loss depends on all the others, and on its place in the step."""
        hidden, tokens = features["hidden"], features["tokens"]
        places = torch.arange(len(hidden), device=hidden.device)
        loss = F.cross_entropy(hidden @ hidden.roll(1, 0).T / WIDTH, places)
        loss = loss + F.mse_loss(self.model.head(hidden), features["target"])
        weight = (tokens % 3 == 0).sum()
        return loss, {"samples": None, "number": int(weight), "tensor": weight}[self.plan.weight]

    def critic_loss(self, batch):
        """This is the loss of each earlier pass. It has the form of loss()."""
        (x, tokens, _), critic = batch, self.model.critic
        fake = self.model(x, tokens).detach()
        return (F.softplus(critic(fake)) + F.softplus(-critic(x))).mean(), None

    def update(self):
        for optimizer in filter(None, (self.optimizer, self.state.get("sparse"))):
            if any(p.grad is not None for group in optimizer.param_groups for p in group["params"]):
                self.scaler.step(optimizer)
        self.scaler.update()

    def _train_critic(self, features, x):
        critic = self.model.critic
        if "backward" in self.plan.in_loss:
            self.model.head(x).square().mean().backward()
        if {"gan", "step_in_loss"} & {*self.plan.in_loss}:
            critic.zero_grad()
            (F.softplus(critic(features.detach())) + F.softplus(-critic(x))).mean().backward()
        if "step_in_loss" in self.plan.in_loss:
            self.optimizer.step()

    def body(self):
        named = sorted(self.model.named_parameters(remove_duplicate=False))
        dense = [
            p
            for p in dict.fromkeys(p for _, p in named)
            if p.grad is not None and not p.grad.is_sparse
        ]
        if "clip" in self.plan.in_body:
            nn.utils.clip_grad_norm_(dense, 0.5)
        if "assign_grad" in self.plan.in_body:
            for parameter in dense:
                parameter.grad.data = parameter.grad.data.tanh()
        self.update()
        if schedule := self.state.get("schedule"):
            schedule.step()
        if "average" in self.plan.in_body:
            bias = self.model.head.bias.detach()
            self.values["average"] = self.values.get("average", bias).lerp(bias, 0.25)

    def after_epoch(self, number):
        for epoch, change, index in self.plan.between_epochs:
            if epoch == number:
                getattr(self, f"_{change}")(getattr(self.model, f"layer{index}"))

    def result(self):
        """Every tensor that the program ends with, but for caches."""
        model = self.model
        tensors = [*model.named_parameters(remove_duplicate=False), *model.named_buffers()]
        kept = {name: tensor.detach() for name, tensor in tensors if "cache" not in name}
        return kept | self.values

    def _train_too(self, parameters):
        self.optimizer.add_param_group({"params": list(parameters)})
        if schedule := self.state.get("schedule"):
            schedule.base_lrs.append(schedule.base_lrs[0])

    def _cast_and_back(self, layer):
        dtype = layer.linear.bias.dtype
        layer.to(torch.float32 if dtype == torch.float64 else torch.float64).cpu()
        layer.to(self.device, dtype)

    def _cast(self, layer):
        layer.float()
        for optimizer in filter(None, (self.optimizer, self.state.get("sparse"))):
            for parameter in layer.parameters():
                optimizer.state.pop(parameter, None)

    @staticmethod
    def _weight_of(layer):
        return getattr(layer.linear, "weight_orig", layer.linear.weight)

    def _transpose(self, layer):
        weight = self._weight_of(layer)
        weight.data = weight.data.t().contiguous().t()

    def _freeze(self, layer):
        layer.linear.requires_grad_(False)

    def _unfreeze(self, layer):
        layer.linear.requires_grad_(True)

    def _replace_head(self, _):
        self.model.head = nn.Linear(WIDTH, 1, device=self.device)
        for parameter in self.model.head.parameters():
            nn.init.constant_(parameter, 0.1)
        self._train_too(self.model.head.parameters())

    def _add_parameter(self, layer):
        if not hasattr(layer, "offset"):
            layer.offset = nn.Parameter(torch.full((WIDTH,), 0.1, device=self.device))
            self._train_too([layer.offset])

    def _add_buffer(self, layer):
        if not hasattr(layer, "offset"):
            layer.register_buffer("offset", torch.linspace(0, 0.3, WIDTH, device=self.device))

    def _drop_bias(self, _):
        self.model.critic.bias = None

    def _prune(self, layer):
        prune.custom_from_mask(layer.linear, "weight", torch.eye(WIDTH, device=self.device) == 0)

    def _tie(self, _):
        self.model.critic.weight = self.model.head.weight

    def _change_setting(self, layer):
        layer.gain = 0.5

    def _add_module(self, _):
        self.model.layer9 = Plain().to(self.device)
        for parameter in self.model.layer9.parameters():
            nn.init.constant_(parameter, 0.1)
        self._train_too(self.model.layer9.parameters())
