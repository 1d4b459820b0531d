"""Keys that are pressed while no line is being edited."""

import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from prompt_toolkit.input import Input
if sys.platform != "win32":
    import termios

FLAGS = 3  # where a terminal's mode has its local flags
_is_held = False


@cache
def keyboard() -> "Input":
    """One for the whole process, because a paste can begin during a reply and end in the editor."""
    from prompt_toolkit.input import create_input  # slow to import, and a pipe does without

    return create_input(always_prefer_tty=True)


def _is_free() -> bool:
    """Not in a background job, not before a pipe where a pager may read keys, and not in another program's hands."""
    try:
        is_in_foreground = os.tcgetpgrp(sys.stderr.fileno()) == os.getpgrp()
        is_last_in_pipeline = not stat.S_ISFIFO(os.fstat(sys.stdout.fileno()).st_mode)
        if not (is_in_foreground and is_last_in_pipeline):
            return False
        return bool(termios.tcgetattr(keyboard().fileno())[FLAGS] & termios.ICANON)
    except (OSError, termios.error):
        return False


@contextmanager
def holding_keys() -> Iterator[bool]:
    """Keys are not echoed, and wait to be read. Gives whether that could be done."""
    global _is_held
    if _is_held or sys.platform == "win32" or not _is_free():
        yield _is_held
        return
    with keyboard().raw_mode():
        mode = termios.tcgetattr(keyboard().fileno())
        mode[FLAGS] |= termios.ISIG | termios.NOFLSH  # Ctrl-C still interrupts, and discards no output
        termios.tcsetattr(keyboard().fileno(), termios.TCSANOW, mode)
        try:
            _is_held = True
            yield True
        finally:
            _is_held = False


def was_pressed(character: str) -> bool:
    """Inside `holding_keys`. All other keys are kept for the line editor."""
    from prompt_toolkit.input.typeahead import store_typeahead

    presses = keyboard().read_keys()
    others = [press for press in presses if press.data != character]
    store_typeahead(keyboard(), others)
    return len(others) < len(presses)
