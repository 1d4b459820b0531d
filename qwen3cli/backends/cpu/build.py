"""Compiles every kernel into one object file: `python -m qwen3cli.backends.cpu.build FOLDER`.

`library.py` runs this in a process of its own, so that a warm start never imports Numba.
Every kernel gets the C signature `void(first, last, worker, int64 *arguments)`.
"""

import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, get_type_hints

import llvmlite.binding as llvm
import numba
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic

from qwen3cli.backends.cpu.isa import target_machine
from qwen3cli.backends.cpu.kernels import attention, dense, experts, packed, probe, rotary, rowwise, team
from qwen3cli.backends.cpu.vector.staging import PointerType
from qwen3cli.backends.cpu.vector.target import ISA

STORED_KINDS = {"bfloat16": "bf16", "float16": "f16", "float32": "f32"}
ENTRY = types.void(types.int64, types.int64, types.int64, types.CPointer(types.int64))


def _kernels() -> Iterator[tuple[str, Any, str]]:
    """Each kernel's name, its function, and what a `Stored` pointer means in it."""
    plain = (
        team.serve,
        probe.read_memory,
        rowwise.rms_norm,
        rowwise.swiglu,
        rotary.rotate_and_cache,
        attention.attend,
        attention.merge_heads,
        experts.route,
        experts.group_by_expert,
        experts.gather_inputs,
        experts.swiglu_pairs,
        experts.add_experts,
    )
    for kernel in plain:
        yield kernel.__name__, kernel, ""
    for bits in (8, 4):
        yield f"product_int{bits}", (product := packed.packed_product(bits)), ""
        yield f"experts_int{bits}", experts.packed_experts(product), ""
    for dtype, kind in STORED_KINDS.items():
        for reader in (dense.embed, dense.dense_product, dense.score_rows, experts.dense_experts):
            yield f"{reader.__name__}_{dtype}", reader, kind


def _parameters(kernel: Any, stored: str) -> dict[str, types.Type]:
    """The Numba types of the parameters that come from the recorded call."""
    hints = list(get_type_hints(kernel.py_func, include_extras=True).items())[3:-1]
    scalars = {int: types.int64, float: types.float64}
    return {
        name: scalars.get(hint) or PointerType(hint.__metadata__[0].replace("stored", stored)) for name, hint in hints
    }


def _compile_entry(kernel: Callable[..., None], parameters: list[types.Type]) -> Any:
    typed = types.Tuple(parameters)

    @intrinsic
    def unpack(_typing_context: Any, words: types.Type) -> Any:
        def read(context: Any, builder: ir.IRBuilder, _signature: Any, values: list[ir.Value]) -> ir.Value:
            return builder.load(builder.bitcast(values[0], context.get_value_type(typed).as_pointer()))

        return typed(words), read

    def entry(first: int, last: int, worker: int, words: Any) -> None:
        kernel(first, last, worker, *unpack(words))

    return numba.cfunc(ENTRY, error_model="numpy", _nrt=False)(entry)


def build(folder: Path) -> None:
    machine = target_machine(ISA)
    module = llvm.parse_assembly("")
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    signatures = {}
    for name, kernel, stored in _kernels():
        parameters = _parameters(kernel, stored)
        entry = _compile_entry(kernel, list(parameters.values()))
        part = llvm.parse_assembly(entry.inspect_llvm())
        part.get_function(entry.native_name).name = name
        module.link_in(part)
        signatures[name] = list(parameters)

    # With all else private, LLVM can see that nothing raises, and drops Numba's calls into Python.
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and symbol.name not in signatures:
            symbol.linkage = "internal"
    tuning = llvm.create_pipeline_tuning_options(speed_level=3)
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, tuning)
    for _ in range(2):
        passes.getModulePassManager().run(module, passes)
    (folder / "kernels.o").write_bytes(machine.emit_object(module))
    (folder / "signatures.json").write_text(json.dumps(signatures))


if __name__ == "__main__":
    build(Path(sys.argv[1]))
