"""Packing is one forward pass in float32. Each product sees its real inputs, packs its weights, and moves on."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from qwen3cli.errors import Qwen3Error
from qwen3cli.model.decoder import LanguageModel
from qwen3cli.model.operations import Operations
from qwen3cli.model.rope import rope_table
from qwen3cli.progress import Advance, Progress
from qwen3cli.quant.layout import Layout, round_up
from qwen3cli.quant.packed import DATA, INDEX, PackedWriter
from qwen3cli.quant.rounding import channel_scales, pack_rows

PIECE_VALUES = 1 << 20  # weights widened at once: they stay in the processor's cache
LAYER_TRIES = (0.85, 0.92, 1.0, 1.08, 1.16)
HEAD_TRIES = (1.0,)  # the packed head only draws up a shortlist


@dataclass(frozen=True)
class Samples:
    """Token ids. Calibration never sees the check."""

    calibration: list[int]
    check: list[int]


def widened_rows(weights: Sequence[Tensor], multiple: int = 1) -> Iterator[Tensor]:
    """The stacked matrices as float32 pieces, all but the last with a multiple of `multiple` rows."""
    stacked = torch.cat(list(weights)) if len(weights) > 1 else weights[0]
    for piece in stacked.split(round_up(max(1, PIECE_VALUES // stacked.shape[1]), multiple)):
        yield piece.float()


def exact_product(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T in float32, without ever holding the whole weight in float32."""
    return torch.cat([x @ piece.T for piece in widened_rows([weight])], dim=-1)


class Packer(Operations):
    """Runs both samples side by side in one row, each blind to the other."""

    def __init__(
        self, model: LanguageModel, samples: Samples, bits: int, layout: Layout, writer: PackedWriter, advance: Advance
    ) -> None:
        lengths = (len(samples.calibration), len(samples.check))
        positions = torch.cat([torch.arange(length) for length in lengths])
        mask = torch.block_diag(*(torch.ones(length, length, dtype=torch.bool).tril() for length in lengths))
        super().__init__(model.config, rope_table(model.config, positions[None]), mask)
        self._names = {module: name for name, module in model.named_modules()}
        self._calibration_tokens = lengths[0]
        self._bits, self._layout, self._writer, self._advance = bits, layout, writer, advance

    def embed(self, tokens: Tensor, embedding: nn.Embedding) -> Tensor:
        return embedding(tokens).float()

    def project(self, x: Tensor, *linears: nn.Linear) -> list[Tensor]:
        self.pack(x, linears, self._bits, LAYER_TRIES)
        return [exact_product(x, linear.weight) + (0 if linear.bias is None else linear.bias) for linear in linears]

    def pack(self, x: Tensor, linears: Sequence[nn.Linear], bits: int, tries: tuple[float, ...]) -> None:
        name, weights = self._names[linears[0]], [linear.weight for linear in linears]
        # Position 0 counts: its activations are thousands of times the rest, in every sequence.
        input_power = x[0, : self._calibration_tokens].square().mean(0)
        weight_power = torch.stack([piece.square().sum(0) for piece in widened_rows(weights)]).sum(0) / sum(
            map(len, weights)
        )
        if not (input_power.isfinite().all() and weight_power.isfinite().all()):
            raise Qwen3Error(f"The checkpoint has weights that are not finite, at or before {name}. Download it again.")
        scales = channel_scales(input_power, weight_power)
        pieces = (
            pack_rows(piece, scales, bits, self._layout, tries) for piece in widened_rows(weights, self._layout.panel)
        )
        self._writer.add(name, bits, pieces, 1 / scales)
        self._advance(sum(weight.numel() for weight in weights))


@torch.inference_mode()
def pack_model(
    model: LanguageModel, samples: Samples, bits: int, layout: Layout, folder: Path, progress: Progress
) -> Tensor:
    """Write the packed weights. Returns the source model's last hidden states on the check sample."""
    total = sum(module.weight.numel() for module in model.modules() if isinstance(module, nn.Linear))
    with (
        (folder / DATA).open("wb", buffering=1 << 24) as file,
        progress(f"Packing to int{bits} (once)", total) as advance,
    ):
        writer = PackedWriter(file)
        packer = Packer(model, samples, bits, layout, writer, advance)
        hidden = model.hidden_states(torch.tensor([samples.calibration + samples.check]), packer)
        packer.pack(hidden, [model.lm_head], 4, HEAD_TRIES)
    (folder / INDEX).write_text(json.dumps(writer.index))
    return hidden[0, len(samples.calibration) :]
