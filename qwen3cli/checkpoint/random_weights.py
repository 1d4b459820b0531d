"""A model's shape on random weights, for measuring speed without a download."""

import os

import torch

from qwen3cli.checkpoint.catalog import chosen_name, find_known
from qwen3cli.checkpoint.checkpoint import Checkpoint
from qwen3cli.checkpoint.deferred import Weights
from qwen3cli.checkpoint.weights import empty_model, fill_model
from qwen3cli.model.config import Qwen3Config
from qwen3cli.model.decoder import LanguageModel

SMALLEST_POOL = 1 << 28  # values; far more than any processor caches
DEVIATION = 0.02
DRAWN = 1_000_003  # values drawn, then repeated; a prime, so that no two rows are alike


def find_shape(model: Qwen3Config | str | os.PathLike[str] | None, revision: str | None, offline: bool) -> Qwen3Config:
    if isinstance(model, Qwen3Config):
        return model
    known = find_known(chosen_name(model))
    return Qwen3Config(**known.shape) if known else Checkpoint(model, revision, offline).config


def random_model(config: Qwen3Config) -> LanguageModel:
    """The same bfloat16 weights every time. Matrices are windows on one pool, so a large model needs little memory."""
    model = empty_model(config)
    sizes = [parameter.numel() for parameter in model.parameters()]
    drawn = (torch.randn(DRAWN, generator=torch.Generator().manual_seed(0)) * DEVIATION).bfloat16()
    pool = drawn.repeat(min(sum(sizes), max(*sizes, SMALLEST_POOL) + SMALLEST_POOL) // DRAWN + 1)
    tensors: Weights = {}
    start = 0
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:
            tensors[name] = torch.ones(parameter.shape, dtype=torch.bfloat16)
            continue
        start = start if start + parameter.numel() <= len(pool) else 0
        tensors[name] = pool[start : (start := start + parameter.numel())].view(parameter.shape)
    return fill_model(model, tensors)
