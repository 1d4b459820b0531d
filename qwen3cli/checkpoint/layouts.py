"""Other ways in which a checkpoint may store the model's weights."""

from functools import partial

import torch
from torch import Tensor

from qwen3cli.checkpoint.deferred import Deferred, Weights
from qwen3cli.errors import Qwen3Error

SCALES = "_scale_inv"  # despite the name, the weights are multiplied by them
FUSED_EXPERTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def split_experts(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """transformers 5 can stack a layer's experts, and their FP8 scales, with the gate's rows before the up's."""
    split = {}
    for name, tensor in tensors.items():
        owner, _, stored = name.rpartition(".")
        parts = FUSED_EXPERTS.get(stored.removesuffix(SCALES), ())
        if not (parts and owner.endswith(".experts") and tensor.ndim == 3):
            split[name] = tensor
            continue
        suffix = SCALES if stored.endswith(SCALES) else ""
        for expert, stacked in enumerate(tensor):
            for part, rows in zip(parts, stacked.tensor_split(len(parts)), strict=True):
                split[f"{owner}.{expert}.{part}.weight{suffix}"] = rows
    return split


def apply_fp8_scales(tensors: dict[str, Tensor], block: tuple[int, int]) -> Weights:
    """Each FP8 matrix has a scale for each block, in any float type."""
    weights: Weights = dict(tensors)
    for name, codes in tensors.items():
        if codes.dtype != torch.float8_e4m3fn:
            continue
        scales = weights.pop(name + SCALES, None)
        grid = tuple(-(-size // step) for size, step in zip(codes.shape, block, strict=False))
        if not (isinstance(scales, Tensor) and scales.is_floating_point() and codes.ndim == 2 and scales.shape == grid):
            raise Qwen3Error(f"{name} is FP8, so the checkpoint needs {name}{SCALES} with the shape {list(grid)}.")
        weights[name] = Deferred(codes.shape, partial(_dequantize, codes, scales, block))
    return weights


def _dequantize(codes: Tensor, scales: Tensor, block: tuple[int, int]) -> Tensor:
    rows, columns = (torch.arange(size) // step for size, step in zip(codes.shape, block, strict=True))
    return codes.float().mul_(scales.float()[:, columns][rows])
