"""The instruction sets that the kernels are tuned for, and the choice among them."""

import os
from dataclasses import dataclass
from typing import Literal

import llvmlite.binding as llvm
import numpy as np

from qwen3cli.errors import Qwen3Error


@dataclass(frozen=True)
class InstructionSet:
    """An LLVM target, and the tile shapes that fill its registers."""

    name: str
    cpu: str
    features: tuple[str, ...]
    dot: Literal["vpdpbusd", "vpmaddubsw", "sdot", "portable"]
    lanes: int  # float32 values in a register
    tile_tokens: int  # a tile's height
    panel: int  # the width of an integer tile
    float_width: int  # the width of a floating-point tile
    weight_offset: int  # x86 multiplies unsigned bytes by signed ones


_AVX2 = ("avx2", "fma", "f16c", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni")

# Fastest first.
INSTRUCTION_SETS = {
    isa.name: isa
    for isa in (
        InstructionSet("avx512-vnni", "x86-64-v4", _AVX512, "vpdpbusd", 16, 6, 64, 64, 128),
        InstructionSet("avx-vnni", "x86-64-v3", (*_AVX2, "avxvnni"), "vpdpbusd", 8, 6, 16, 16, 128),
        InstructionSet("avx2", "x86-64-v3", _AVX2, "vpmaddubsw", 8, 6, 16, 16, 128),
        InstructionSet("neon", "generic", ("neon", "dotprod"), "sdot", 4, 6, 16, 16, 0),
        InstructionSet("portable", "generic", (), "portable", 4, 2, 8, 8, 0),
    )
}


def supported_instruction_sets() -> list[InstructionSet]:
    """Those that this processor runs, fastest first."""
    if llvm.get_process_triple().startswith(("arm64", "aarch64")):
        # LLVM's own list is empty on some Arm systems. NumPy asks the operating system.
        extensions = np.show_config(mode="dicts")["SIMD Extensions"]
        present = {"neon", "dotprod"} if "ASIMDDP" in (*extensions["baseline"], *extensions.get("found", ())) else set()
    else:
        present = {name for name, enabled in llvm.get_host_cpu_features().items() if enabled}
    return [isa for isa in INSTRUCTION_SETS.values() if present.issuperset(isa.features)]


def processor_name() -> str:
    return str(llvm.get_host_cpu_name())


def choose_instruction_set() -> InstructionSet:
    """The one named by `QWEN3_ISA`, or else the fastest."""
    supported = {isa.name: isa for isa in supported_instruction_sets()}
    name = os.environ.get("QWEN3_ISA", "").lower() or next(iter(supported))
    if name not in supported:
        raise Qwen3Error(f"QWEN3_ISA is {name!r}, but this processor runs only {', '.join(supported)}.")
    return supported[name]


def target_machine(isa: InstructionSet) -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(
        cpu=isa.cpu,
        features=",".join(f"+{feature}" for feature in isa.features),
        opt=3,
        reloc="static" if target.name.startswith("x86") else "default",  # what LLVM's in-memory linker expects
        codemodel="jitdefault",
        jit=True,
    )
