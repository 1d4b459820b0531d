"""Notices and progress on standard error, and text that cannot drive the terminal."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from rich.console import Console

from qwen3cli.progress import Advance

CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def harmless(text: str) -> str:
    """With control characters made visible, so that escape sequences are only text."""
    return CONTROL_CHARACTERS.sub(lambda match: "" if match[0] == "\r" else repr(match[0])[1:-1], text)


def plain_console(file: TextIO | None = None, *, stderr: bool = False) -> Console:
    """Prints strings as they are: no markup, emoji codes, highlighting or wrapping."""
    return Console(file=file, stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def notice(text: str, style: str = "dim") -> None:
    plain_console(stderr=True).print(harmless(text), style=style)


@contextmanager
def show_progress(description: str, total: float | None) -> Iterator[Advance]:
    """A bar that goes away when done; in a log, one line."""
    console = plain_console(stderr=True)
    if not console.is_terminal:
        notice(description)
        yield lambda amount: None
        return
    from rich import progress

    clock = progress.TimeElapsedColumn() if total is None else progress.TimeRemainingColumn()
    label = progress.TextColumn("{task.description}", markup=False)
    columns = (label, progress.BarColumn(), progress.TaskProgressColumn(), clock)
    with progress.Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(harmless(description), total=total)
        yield lambda amount: bar.advance(task, amount)
