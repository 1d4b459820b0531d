"""Rotary position embedding: channels i and i + head_dim / 2 turn together, by an angle that grows with position."""

import math

import torch
from torch import Tensor

from qwen3cli.model.config import Qwen3Config, Yarn


def rope_table(config: Qwen3Config, positions: Tensor) -> Tensor:
    """[...] positions -> float32 [..., head_dim]: each pair's cosine, then each pair's sine."""
    exponents = torch.arange(0, config.head_dim, 2, dtype=torch.float32, device=positions.device) / config.head_dim
    frequencies = 1.0 / config.rope_theta**exponents
    if config.yarn:
        slowed = _yarn_ramp(config, config.yarn, positions.device)
        frequencies = frequencies * (1 - slowed) + frequencies / config.yarn.factor * slowed
    angles = positions[..., None].float() * frequencies
    return torch.cat([angles.cos(), angles.sin()], dim=-1) * (config.yarn.attention_factor if config.yarn else 1)


def _yarn_ramp(config: Qwen3Config, yarn: Yarn, device: torch.device) -> Tensor:
    """For each pair, from 0 (fast, and left alone) to 1 (slow, and stretched in full)."""

    def pair_that_turns(times: float) -> float:
        wavelength = yarn.original_max_position_embeddings / times
        return config.head_dim / 2 * math.log(wavelength / math.tau, config.rope_theta)

    low, high = pair_that_turns(yarn.beta_fast), pair_that_turns(yarn.beta_slow)
    if yarn.truncate:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, config.head_dim - 1)
    return ((torch.arange(config.head_dim // 2, device=device) - low) / (high - low or 1e-3)).clamp(0, 1)


def apply_rope(heads: Tensor, table: Tensor) -> Tensor:
    """heads [batch, tokens, heads, head_dim], table [batch, tokens, head_dim]"""
    cos, sin = table[..., None, :].to(heads.dtype).chunk(2, dim=-1)
    low, high = heads.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)
