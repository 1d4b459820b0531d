"""Choosing the device, the backend and the precision, once, at load."""

import logging
import re
from dataclasses import dataclass

import torch

from qwen3cli.backends.base import Backend
from qwen3cli.backends.cpu.backend import unsupported_shape
from qwen3cli.backends.cpu.loading import load_cpu_backend
from qwen3cli.backends.reference import ReferenceBackend
from qwen3cli.backends.source import ModelSource
from qwen3cli.checkpoint.deferred import materialize
from qwen3cli.checkpoint.weights import FLOAT_TYPES
from qwen3cli.errors import Qwen3Error, UsageError
from qwen3cli.model.config import Qwen3Config
from qwen3cli.progress import Progress

log = logging.getLogger(__name__)

PACKED_TYPES = ("int8", "int4")
BACKENDS = ("auto", "reference", "numba")


@dataclass(frozen=True)
class Placement:
    device: str
    backend: str
    dtype: str  # "auto" survives only for the CPU backend, where the self-check decides


def choose_placement(config: Qwen3Config, device: str, backend: str, dtype: str) -> Placement:
    device, backend, dtype = _choose_device(device.lower(), backend.lower()), backend.lower(), dtype.lower()
    for flag, value, known in (("dtype", dtype, ("auto", *FLOAT_TYPES, *PACKED_TYPES)), ("backend", backend, BACKENDS)):
        if value not in known:
            raise UsageError(f"--{flag} must be one of {', '.join(known)}, not {value!r}.")
    obstacle = "it runs on the CPU only" if device != "cpu" else unsupported_shape(config)
    if obstacle and (backend == "numba" or dtype in PACKED_TYPES):
        raise Qwen3Error(
            f"The numba backend, which int8 and int4 need, cannot run this model: {obstacle}. "
            "Use --dtype auto --backend auto."
        )
    if backend == "auto":
        # float32 asks for the right answer, and the kernels keep their cache in 16 bits.
        backend = "reference" if obstacle or dtype == "float32" else "numba"
        if obstacle and device == "cpu" and dtype != "float32":
            log.warning("Using the slower reference backend for this model: %s.", obstacle)
    if backend == "reference":
        if dtype in PACKED_TYPES:
            raise UsageError(f"The reference backend has no {dtype}. Use --backend auto, or a float --dtype.")
        dtype = _natural_float_type(device) if dtype == "auto" else dtype
    return Placement(device, backend, dtype)


def _choose_device(device: str, backend: str) -> str:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", device):
        raise UsageError(f"--device must be auto, cpu, cuda, cuda:N or mps, not {device!r}.")
    if device == "auto":
        return "cuda" if backend != "numba" and torch.cuda.is_available() else "cpu"
    if device == "mps" and not torch.backends.mps.is_available():
        raise Qwen3Error("torch finds no MPS device here. Use --device cpu.")
    if device.startswith("cuda") and int(device.partition(":")[2] or 0) >= (count := torch.cuda.device_count()):
        raise Qwen3Error(
            f"There is no {device}: torch {torch.__version__} finds {count} CUDA devices here. Use --device cpu."
        )
    return device


def _natural_float_type(device: str) -> str:
    if device == "cpu":
        return "float32"  # without bfloat16 instructions, torch's 16-bit products are many times slower
    if device.startswith("cuda") and torch.cuda.get_device_capability(device) < (8, 0):
        return "float16"
    return "bfloat16"


def load_backend(source: ModelSource, placement: Placement, threads: int, progress: Progress) -> Backend:
    torch.set_num_threads(threads)
    if placement.dtype in FLOAT_TYPES:
        materialize(source.model, placement.device, FLOAT_TYPES[placement.dtype])
    if placement.backend == "numba":
        return load_cpu_backend(source, placement.dtype, threads, progress)
    return ReferenceBackend(source.model)
