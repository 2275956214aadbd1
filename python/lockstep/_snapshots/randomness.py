"""Reads and sets the states of random generators, as values that JSON can hold."""

import random
from typing import Any

import numpy as np
import torch

State = Any

GENERATOR_TYPES = (
    random.Random,
    torch.Generator,
    np.random.RandomState,
    np.random.Generator,
    np.random.BitGenerator,
)


def _to_json(state: State) -> State:
    if isinstance(state, dict):
        return {key: _to_json(value) for key, value in state.items()}
    return [state.dtype.name, state.tobytes().hex()] if isinstance(state, np.ndarray) else state


def _from_json(state: State) -> State:
    if isinstance(state, dict):
        return {key: _from_json(value) for key, value in state.items()}
    return np.frombuffer(bytearray.fromhex(state[1]), state[0]) if type(state) is list else state


def state_of(generator: Any) -> State:  # noqa: ANN401
    if isinstance(generator, torch.Generator):
        return _to_json(generator.get_state().numpy())
    if isinstance(generator, random.Random):
        version, words, gauss = generator.getstate()
        return [version, _to_json(np.array(words, np.uint32)), gauss]
    if isinstance(generator, np.random.RandomState):
        return _to_json(generator.get_state(legacy=False))
    return _to_json(getattr(generator, "bit_generator", generator).state)


def set_state(generator: Any, state: State) -> None:  # noqa: ANN401
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.from_numpy(_from_json(state)))
    elif isinstance(generator, random.Random):
        generator.setstate((state[0], tuple(_from_json(state[1]).tolist()), state[2]))
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(_from_json(state))
    else:
        getattr(generator, "bit_generator", generator).state = _from_json(state)


def _global_generators() -> dict[str, object]:
    generators = {
        "random": random._inst,
        "numpy": np.random.mtrand._rand,
        "torch": torch.default_generator,
    }
    if torch.cuda.is_initialized():
        generators["torch.cuda"] = torch.cuda.default_generators[torch.cuda.current_device()]
    return generators


def global_states() -> dict[str, State]:
    return {name: state_of(generator) for name, generator in _global_generators().items()}


def set_global_states(states: dict[str, State]) -> None:
    for name, generator in _global_generators().items():
        if name in states:
            set_state(generator, states[name])
