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


@cache
def keyboard() -> "Input":
    """One for the whole process, because a paste can begin during a reply and end in the editor."""
    from prompt_toolkit.input import create_input  # slow to import, and a pipe does without

    return create_input(always_prefer_tty=True)


def _is_ours() -> bool:
    """Not in a background job, and not before a pipe, where a pager may be reading keys."""
    if sys.platform == "win32":
        return False
    try:
        is_in_foreground = os.tcgetpgrp(sys.stderr.fileno()) == os.getpgrp()
        return is_in_foreground and not stat.S_ISFIFO(os.fstat(sys.stdout.fileno()).st_mode)
    except OSError:
        return False


@contextmanager
def holding_keys() -> Iterator[bool]:
    """Keys are not echoed, and wait to be read. Gives whether that could be done."""
    if not _is_ours():
        yield False
        return
    import termios

    with keyboard().raw_mode():
        mode = termios.tcgetattr(keyboard().fileno())
        mode[3] |= termios.ISIG | termios.NOFLSH  # Ctrl-C still interrupts, and discards no output
        termios.tcsetattr(keyboard().fileno(), termios.TCSANOW, mode)
        yield True


def was_pressed(character: str) -> bool:
    """Inside `holding_keys`. All other keys are kept for the line editor."""
    from prompt_toolkit.input.typeahead import store_typeahead

    presses = keyboard().read_keys()
    others = [press for press in presses if press.data != character]
    store_typeahead(keyboard(), others)
    return len(others) < len(presses)
