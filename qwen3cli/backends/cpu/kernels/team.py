"""The loop in which a team of threads works through a program.

Units of work are numbered for ever upwards. Those below OPENED may run; threads claim them, and whoever finishes the
last one opens the next call. Nobody waits for a particular thread, so one that is asleep or slow costs little.
"""

from qwen3cli.backends.cpu.tables import (
    CALL_ARGUMENTS,
    CALL_FIELDS,
    CALL_KERNEL,
    CALL_UNITS,
    TEAM_CALL,
    TEAM_CALL_START,
    TEAM_CLAIMED,
    TEAM_END,
    TEAM_FINISHED,
    TEAM_OPENED,
    TEAM_RUNNING,
    TEAM_THREADS,
    TEAM_YIELD,
)
from qwen3cli.backends.cpu.vector.memory import cast
from qwen3cli.backends.cpu.vector.staging import jit
from qwen3cli.backends.cpu.vector.threads import (
    atomic_add,
    atomic_load,
    atomic_store,
    call_address,
    compare_and_swap,
    spin_hint,
)
from qwen3cli.backends.cpu.vector.values import Longs

SPINS = 1000  # tens of microseconds; after that a waiting thread offers its core to others
PATIENCE = 6000  # a millisecond or two; after that a helper with no program goes to sleep
CALL_BYTES = 8 * CALL_FIELDS


@jit
def _open(team: Longs, address: int) -> None:
    """Open the first call from `address` on that has work, or end the program."""
    while address < team[TEAM_END]:
        units = cast(cast(address, "i64")[CALL_UNITS], "i64")[0]
        if units > 0:
            team[TEAM_CALL], team[TEAM_CALL_START] = address, team[TEAM_OPENED]
            atomic_store(team + TEAM_OPENED, team[TEAM_OPENED] + units)
            return
        address += CALL_BYTES
    atomic_store(team + TEAM_RUNNING, 0)


@jit
def _work(team: Longs, worker: int) -> bool:
    """Claim and do a share of the open call. False if none is left."""
    first, opened = atomic_load(team + TEAM_CLAIMED), atomic_load(team + TEAM_OPENED)
    if first >= opened:
        return False
    # Shares shrink: long streams through memory at first, an even finish at the end.
    share = max(1, (opened - first) // (2 * team[TEAM_THREADS] - 1))
    if compare_and_swap(team + TEAM_CLAIMED, first, first + share):
        address, unit = team[TEAM_CALL], first - team[TEAM_CALL_START]
        call = cast(address, "i64")
        call_address(call[CALL_KERNEL], unit, unit + share, worker, call + CALL_ARGUMENTS)
        if atomic_add(team + TEAM_FINISHED, share) == opened:
            _open(team, address + CALL_BYTES)
    return True


@jit
def serve(start: int, end: int, worker: int, team: Longs) -> None:
    """Worker 0 runs the calls between two addresses. The others help with whatever comes, until they are idle."""
    if worker == 0:
        team[TEAM_END] = end
        atomic_store(team + TEAM_RUNNING, 1)
        _open(team, start)
    patience, idle = PATIENCE if worker else 0, 0
    while atomic_load(team + TEAM_RUNNING) or idle < patience:
        idle = 0 if _work(team, worker) else idle + 1
        if idle > SPINS:
            call_address(team[TEAM_YIELD])
        elif idle:
            spin_hint()
