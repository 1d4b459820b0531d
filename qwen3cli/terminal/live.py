"""Markdown on a terminal, drawn as it arrives."""

import time
from collections.abc import Callable
from typing import TextIO

from rich.text import Text

from qwen3cli.terminal.interrupts import uninterrupted
from qwen3cli.terminal.markdown.stream import MarkdownStream
from qwen3cli.terminal.output import harmless, plain_console
from qwen3cli.terminal.screen import Screen

FRAME_S = 0.05  # text that comes sooner waits for the next frame, so that drawing does not slow its source


class LiveWriter:
    def __init__(self, file: TextIO, style: str, language: str | None, earlier: str, status: Callable[[], str]) -> None:
        """The text continues `earlier`, and is all code if it has a `language`. `status` gives a row below it."""
        console = plain_console(file)
        self._screen, self._markdown, self._status = Screen(console, style), MarkdownStream(console, language), status
        self._markdown.push(harmless(earlier))
        self._waiting, self._next_frame = "", 0.0

    def write(self, text: str) -> None:
        self._waiting += text
        if (now := time.monotonic()) >= self._next_frame:
            self._next_frame = now + FRAME_S
            with uninterrupted():
                finished, status = self._finished_lines(), self._status()
                self._screen.draw(finished, self._markdown.tail() + ([Text(status, "dim italic")] if status else []))

    def close(self) -> None:
        with uninterrupted():
            self._screen.draw(self._finished_lines() + self._markdown.finish(), [])

    def _finished_lines(self) -> list[Text]:
        text, self._waiting = self._waiting, ""
        return self._markdown.push(harmless(text))
