"""Tiny models and data for the tests of lockstep.transformers, and comparisons of their results."""

import random

import pytest
import torch
import transformers

VOCABULARY = 384
# The masks would differ from those of Transformers' own loop.
NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
TIMINGS = ("runtime", "per_second", "preparation_time")


def tiny_gpt(**settings):
    torch.manual_seed(0)
    shape = {"vocab_size": VOCABULARY, "n_positions": 128, "n_embd": 16, "n_layer": 1, "n_head": 2}
    tokens = {"bos_token_id": 1, "eos_token_id": 1, "pad_token_id": 0}
    config = transformers.GPT2Config(**shape | NO_DROPOUT | tokens | settings)
    return transformers.GPT2LMHeadModel(config)


def byte_tokenizer():
    return transformers.ByT5Tokenizer()


def texts(count, seed=0):
    """Their lengths differ widely, so a mean over samples is far from one over tokens."""
    draw = random.Random(seed)
    words = ["the", "job", "defines", "a", "run", "and", "workers", "lend", "it", "compute"]
    return [" ".join(draw.choices(words, k=draw.choice([2, 3, 18]))) for _ in range(count)]


def assert_same_log(ours, theirs, rel=1e-3):
    def without_timings(entry):
        return {key: value for key, value in entry.items() if not key.endswith(TIMINGS)}

    assert [entry["step"] for entry in ours] == [entry["step"] for entry in theirs]
    for one, other in zip(ours, theirs, strict=True):
        assert without_timings(one) == pytest.approx(without_timings(other), rel=rel)


def assert_same_weights(ours, theirs, atol=2e-5):
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=atol, rtol=0)
