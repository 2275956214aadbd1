"""Reads a state_dict that torch.save has written, without running any code from the file."""

import io
import pickle
import re
import warnings
from collections.abc import Mapping

import torch
from torch import Tensor

# A script's own checkpoint usually has the model under one of these keys, beside the optimizer.
_MODEL_KEYS = ("state_dict", "model", "model_state_dict", "model_state", "net", "module")
_REMEDY = "save the model with torch.save(model.state_dict(), ...)"


def read(contents: memoryview) -> dict[str, Tensor] | str:
    """Returns the tensors by name, or else a text that says what is wrong with the file."""
    try:
        with warnings.catch_warnings(action="ignore"):
            loaded = torch.load(io.BytesIO(contents), map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged file can cause an exception of any type.
        return _describe_failure(error)
    if not isinstance(loaded, Mapping):
        return f"it holds an object of the type {type(loaded).__name__}; {_REMEDY}"
    nested = [key for key in _MODEL_KEYS if isinstance(loaded.get(key), Mapping)]
    if len(nested) == 1:
        loaded = loaded[nested[0]]
    tensors = {}
    for name, value in loaded.items():
        if isinstance(name, str) and name.endswith("_extra_state"):
            continue
        if not isinstance(name, str) or not isinstance(value, Tensor):
            kind = type(value).__name__
            return f"it is no state_dict, as its {name!r} is of the type {kind}; {_REMEDY}"
        if value.layout != torch.strided or value.is_meta or value.is_quantized or value.is_nested:
            return f"its {name} is not a plain tensor with values"
        tensors[name.encode(errors="replace").decode()] = value.detach()
    return tensors


def _describe_failure(error: Exception) -> str:
    found = re.search(r"GLOBAL (\S+)", str(error))
    if isinstance(error, pickle.UnpicklingError) and found:
        return f"it holds a pickled {found[1]}, which Lockstep does not run; {_REMEDY}"
    if "TorchScript" in str(error):
        return f"it is a TorchScript archive, which Lockstep does not run; {_REMEDY}"
    return f"it is damaged, or torch.save did not write it ({type(error).__name__})"
