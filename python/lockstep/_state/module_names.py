"""Names modules and tensors in the same way whether or not the model is compiled."""

from torch import nn


def plain_name(name: str) -> str:
    """Returns the name without the components that torch.compile's wrappers add."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def qualified_name(module: str, key: str) -> str:
    return f"{module}.{key}" if module else key


def modules_by_name(model: nn.Module) -> dict[str, nn.Module]:
    """Lists a shared module under each of its names, and a compiled one without its wrapper."""
    return {plain_name(name): child for name, child in model.named_modules(remove_duplicate=False)}
