"""Where streamed text goes: as it is into a pipe, or as Markdown onto a terminal."""

from collections.abc import Callable
from typing import Protocol, TextIO

from qwen3cli.terminal.output import harmless, takes_escapes


class Writer(Protocol):
    def write(self, text: str) -> None: ...

    def close(self) -> None: ...


class PlainWriter:
    def __init__(self, file: TextIO) -> None:
        self._file, self._is_terminal, self._is_inside_line = file, file.isatty(), False

    def write(self, text: str) -> None:
        if text:
            self._is_inside_line = not text.endswith("\n")
            self._file.write(harmless(text) if self._is_terminal else text)
            self._file.flush()

    def close(self) -> None:
        self.write("\n" if self._is_inside_line else "")


def open_writer(
    file: TextIO,
    *,
    style: str = "",
    language: str | None = None,
    earlier: str = "",
    status: Callable[[], str] = str,
) -> Writer:
    """The keywords count only on a terminal; `LiveWriter` explains them."""
    if not takes_escapes(file):
        return PlainWriter(file)
    from qwen3cli.terminal.live import LiveWriter  # slow to import, and a pipe does without

    return LiveWriter(file, style, language, earlier, status)
