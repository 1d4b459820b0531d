"""What the thread team needs from the processor: atomics, a spin hint and calls through addresses."""

from typing import Any

from llvmlite import ir

from qwen3cli.backends.cpu.vector.staging import staged
from qwen3cli.backends.cpu.vector.target import ISA
from qwen3cli.backends.cpu.vector.values import INT, LONG, Pointer, call, emit, long


@staged
def atomic_load(cell: Pointer) -> Any:
    return emit().load_atomic(cell.to(LONG), "acquire", 8)


@staged
def atomic_store(cell: Pointer, value: int) -> None:
    emit().store_atomic(long(value), cell.to(LONG), "release", 8)


@staged
def atomic_add(cell: Pointer, amount: int) -> Any:
    """Returns the new value."""
    return emit().add(emit().atomic_rmw("add", cell.to(LONG), long(amount), "acq_rel"), long(amount))


@staged
def compare_and_swap(cell: Pointer, expected: int, value: int) -> Any:
    return emit().extract_value(emit().cmpxchg(cell.to(LONG), expected, value, "acq_rel", "acquire"), 1)


@staged
def spin_hint() -> None:
    if "avx2" in ISA.features:
        call("llvm.x86.sse2.pause", ir.VoidType())
    elif "neon" in ISA.features:
        call("llvm.aarch64.isb", ir.VoidType(), INT(15))


@staged
def call_address(address: int, *arguments: Pointer | int) -> None:
    """Call a C function that takes pointers and 64-bit integers."""
    values = [each.address if isinstance(each, Pointer) else long(each) for each in arguments]
    signature = ir.FunctionType(ir.VoidType(), [value.type for value in values])
    emit().call(emit().inttoptr(address, signature.as_pointer()), values)
