"""Rotary position embedding: channels i and i + head_dim / 2 turn together, by an angle that grows with position."""

import torch
from torch import Tensor

from qwen3cli.model.config import Qwen3Config


def rope_table(config: Qwen3Config, positions: Tensor) -> Tensor:
    """[...] positions -> float32 [..., head_dim]: each pair's cosine, then each pair's sine."""
    exponents = torch.arange(0, config.head_dim, 2, dtype=torch.float32, device=positions.device) / config.head_dim
    frequencies = 1.0 / config.rope_theta**exponents
    angles = positions[..., None].float() * frequencies
    return torch.cat([angles.cos(), angles.sin()], dim=-1)


def apply_rope(heads: Tensor, table: Tensor) -> Tensor:
    """heads [batch, tokens, heads, head_dim], table [batch, tokens, head_dim]"""
    cos, sin = table[..., None, :].to(heads.dtype).chunk(2, dim=-1)
    low, high = heads.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)
