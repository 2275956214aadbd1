"""Describes how a loop has changed a model's structure, and changes another model alike.

A trainer that joins or resumes has built the model as it was at the start, and has skipped the
earlier epochs' code. Tensors can be sent to it, but code cannot.
"""

from typing import Any, NoReturn, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.utils import prune

from .. import _native
from .module_names import modules_by_name, qualified_name

# A structure maps each module's name to a description that holds plain values only.
Structure: TypeAlias = dict[str, dict[str, Any]]


def _own_tensors(module: nn.Module) -> dict[str, Tensor]:
    both = (*module._parameters.items(), *module._buffers.items())
    return {
        key: tensor
        for key, tensor in sorted(both)
        if tensor is not None and key not in module._non_persistent_buffers_set
    }


def _describe_tensor(tensor: Tensor, first_name: str) -> dict[str, Any]:
    """`first_name` is the tensor's own name, or for a tied parameter the first of its names."""
    return {
        "is_parameter": isinstance(tensor, nn.Parameter),
        "dtype": tensor.dtype,
        "shape": tuple(tensor.shape),
        "strides": None
        if tensor.is_contiguous()
        else torch.empty_like(tensor, device="meta").stride(),
        "first_name": first_name,
    }


def _pruned_tensors(module: nn.Module) -> list[str]:
    hooks = module._forward_pre_hooks.values()
    return sorted(hook._tensor_name for hook in hooks if isinstance(hook, prune.BasePruningMethod))


def describe(model: nn.Module) -> Structure:
    structure: Structure = {}
    first_names: dict[int, str] = {}
    for name, module in sorted(modules_by_name(model).items()):
        tensors = {}
        for key, tensor in _own_tensors(module).items():
            first_name = qualified_name(name, key)
            if isinstance(tensor, nn.Parameter):
                first_name = first_names.setdefault(id(tensor), first_name)
            tensors[key] = _describe_tensor(tensor, first_name)
        structure[name] = {
            "class": type(module).__name__,
            "pruned": _pruned_tensors(module),
            "tensors": tensors,
        }
    return structure


def changes(model: nn.Module, initial: Structure) -> dict[str, dict[str, Any] | None]:
    """Describes the modules that differ from `initial`. Those that are gone map to None."""
    now, modules = describe(model), modules_by_name(model)
    changed = {
        name: now.get(name) for name in sorted(now | initial) if now.get(name) != initial.get(name)
    }
    for name, module in changed.items():
        if not module or name not in initial:
            continue
        before, after = initial[name]["tensors"].keys(), module["tensors"].keys()
        if before != after:
            # A new tensor may be of use only to a new hook, as with weight_norm.
            module["hooks"] = len(modules[name]._forward_pre_hooks)
            module["set_to_none"] = sorted(
                key for key in before - after if getattr(modules[name], key, False) is None
            )
    return changed


def _refuse(name: str, difference: str) -> NoReturn:
    _native.refuse(
        f"the job's loop has changed {name or 'the model'}: {difference}. A trainer that joins or "
        "resumes skips the earlier epochs, and cannot be sent code; make that change before an "
        "epoch's steps, under a test such as `epoch.number >= 2 and not changed`"
    )


def apply(
    model: nn.Module,
    initial: Structure,
    changed: dict[str, dict[str, Any] | None],
    device: torch.device,
) -> None:
    """Gives `model` the structure of `initial` with `changed`. New tensors are uninitialized."""
    wanted = {name: module for name, module in (initial | changed).items() if module is not None}
    own, modules = describe(model), modules_by_name(model)
    for name in sorted(wanted | own):
        theirs, ours = (each.get(name, {}).get("class", "nothing") for each in (wanted, own))
        if theirs != ours:
            _refuse(name, f"it has {theirs} there, and this trainer {ours}")
    # The names are sorted, so a tied parameter is made under its first name, and then found here.
    made: dict[str, Tensor] = {}
    taken: set[int] = set()
    for name, target in sorted(wanted.items()):
        module = modules[name]
        _match_pruning(module, target["pruned"])
        if _own_tensors(module).keys() != target["tensors"].keys():
            if target.get("hooks", len(module._forward_pre_hooks)) != len(
                module._forward_pre_hooks
            ):
                _refuse(name, "it has other tensors there, and a hook for them")
            for key in _own_tensors(module).keys() - target["tensors"].keys():
                if key in target.get("set_to_none", ()):
                    setattr(module, key, None)
                else:
                    delattr(module, key)
        for key, description in target["tensors"].items():
            tensor = made.get(description["first_name"])
            if tensor is None:
                tensor = _own_tensors(module).get(key)
                # A parameter may be tied in this model, though the job has untied it.
                is_free = id(tensor) not in taken or not description["is_parameter"]
                tensor = _match_tensor(tensor if is_free else None, description, device)
            _set_tensor(module, key, tensor)
            made[qualified_name(name, key)] = tensor
            taken.add(id(tensor))


def _match_pruning(module: nn.Module, wanted: list[str]) -> None:
    """Adds and removes pruning hooks. Any such hook will do, as it only applies a saved mask."""
    pruned = _pruned_tensors(module)
    for key in sorted(set(wanted) - set(pruned)):
        prune.identity(module, key)
    for key in sorted(set(pruned) - set(wanted)):
        prune.remove(module, key)


def _match_tensor(tensor: Tensor | None, wanted: dict[str, Any], device: torch.device) -> Tensor:
    """Returns a tensor as described. It reuses `tensor` if it can, as the script may name it."""
    if tensor is None or isinstance(tensor, nn.Parameter) != wanted["is_parameter"]:
        tensor = torch.empty(0, device=device)
        tensor = nn.Parameter(tensor, requires_grad=False) if wanted["is_parameter"] else tensor
    if _describe_tensor(tensor, wanted["first_name"]) != wanted:
        shape, strides, dtype = wanted["shape"], wanted["strides"], wanted["dtype"]
        tensor.grad = None
        tensor.data = (
            torch.empty(shape, dtype=dtype, device=device)
            if strides is None
            else torch.empty_strided(shape, strides, dtype=dtype, device=device)
        )
    return tensor


def _set_tensor(module: nn.Module, key: str, tensor: Tensor) -> None:
    if getattr(module, key, None) is tensor:
        return
    if isinstance(tensor, nn.Parameter):
        setattr(module, key, tensor)
        return
    if key not in module._buffers and hasattr(module, key):
        delattr(module, key)
    module.register_buffer(key, tensor)
