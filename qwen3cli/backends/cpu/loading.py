"""Preparing a model for the CPU backend: compile, pack, and check the result against the source."""

import copy
import json
import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from qwen3cli import __version__
from qwen3cli.backends.base import Backend
from qwen3cli.backends.cpu.backend import CpuBackend
from qwen3cli.backends.cpu.isa import choose_instruction_set
from qwen3cli.backends.cpu.library import compiled_kernels, open_library
from qwen3cli.backends.shortlist import WIDEST_TOP_K, shortlist
from qwen3cli.backends.source import ModelSource
from qwen3cli.checkpoint.deferred import materialize
from qwen3cli.progress import Progress
from qwen3cli.quant import layout
from qwen3cli.quant.calibration import exact_product, pack_model
from qwen3cli.quant.fidelity import kl_divergence
from qwen3cli.quant.packed import map_packed
from qwen3cli.storage import cached_folder, fingerprint

log = logging.getLogger(__name__)

CHECK = "check.json"
WORST_KL = {8: 0.02, 4: 0.5}  # many times what a sound conversion shows
WORST_SHORTLIST_LOSS = 1e-3


def load_cpu_backend(source: ModelSource, dtype: str, threads: int, progress: Progress) -> CpuBackend:
    """`dtype` is auto, int8, int4, or the float type that the model has."""
    isa = choose_instruction_set()
    library = open_library(isa, compiled_kernels(isa, progress))
    if dtype not in ("auto", "int8", "int4"):
        return CpuBackend(source.model, {}, library, threads)
    bits, arrangement = 4 if dtype == "int4" else 8, layout.Layout(isa.panel, isa.weight_offset)

    def convert(folder: Path) -> None:
        samples, model = source.samples(), copy.copy(source.model)
        model.config = replace(model.config, yarn=None)  # one packing serves every length of context
        true_hidden = pack_model(model, samples, bits, arrangement, folder, progress)
        with progress("Checking the packed model", None):
            backend = CpuBackend(model, map_packed(folder), library, threads)
            figures = _compare(backend, samples.check, exact_product(true_hidden, source.model.lm_head.weight))
        (folder / CHECK).write_text(json.dumps(figures))

    recipe = [path.read_bytes() for path in sorted(Path(layout.__file__).parent.glob("*.py"))]
    entry = source.cache_entry(f"int{bits}-panel{arrangement.panel}-offset{arrangement.offset}")
    folder = cached_folder(entry, fingerprint(source.version, recipe, __version__), convert)
    packed, figures = map_packed(folder), json.loads((folder / CHECK).read_bytes())
    if not figures["shortlist_loss"] <= WORST_SHORTLIST_LOSS:
        log.warning("The 4-bit head missed likely tokens in its self-check, so the slower full head is used.")
        del packed["lm_head"]
    if not figures["kl"] <= WORST_KL[bits]:
        finding = f"int{bits} is a poor match for this model (KL {figures['kl']:.3g} in its self-check)"
        if dtype == "auto":
            log.warning("%s, so the checkpoint's own precision is used. --dtype int8 overrides that.", finding)
            packed = {}
            materialize(source.model, "cpu", source.model.model.norm.weight.dtype)
        else:
            log.warning("%s. --dtype bfloat16 is exact.", finding)
    backend = CpuBackend(source.model, packed, library, threads)
    backend.self_check = figures
    return backend


def _compare(backend: Backend, tokens: list[int], true_logits: torch.Tensor) -> dict[str, float]:
    """Mean KL from the source, and the mean share of top-k probability that the shortlist misses."""
    divergences, losses = [], []
    steps = backend.score(backend.new_cache(len(tokens)), tokens)
    for logits, truth in zip(steps, true_logits.split(backend.step_outputs), strict=True):
        divergences += kl_divergence(truth, logits).tolist()
        best = logits.topk(min(WIDEST_TOP_K, logits.shape[1]))
        for estimates, ids, shares in zip(
            backend.estimates(), best.indices.numpy(), best.values.softmax(1).numpy(), strict=True
        ):
            losses.append(shares[~np.isin(ids, shortlist(estimates))].sum())
    return {"kl": float(np.mean(divergences)), "shortlist_loss": float(np.mean(losses))}
