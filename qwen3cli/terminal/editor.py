"""The line editor."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.filters import is_searching
from prompt_toolkit.history import FileHistory, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.layout.processors import TabsProcessor
from prompt_toolkit.output import create_output

from qwen3cli.terminal.keyboard import holding_keys, keyboard
from qwen3cli.terminal.output import harmless

KEYS = {
    "Enter": "Send the message.",
    "Alt-Enter, or \\ then Enter": "Start a new line.",
    "Up, Down, Ctrl-R": "Bring back or search earlier input.",
    "Ctrl-X Ctrl-E": "Write the message in $EDITOR.",
    "Tab": "Complete a command, a name or a path.",
}


@dataclass(frozen=True)
class Offer:
    """What completion knows of a command."""

    summary: str
    words: Callable[[], Iterable[str]] = tuple  # for its argument
    takes_path: bool = False


class CommandCompleter(Completer):
    def __init__(self, commands: Mapping[str, Offer]) -> None:
        self._commands = commands

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        name, space, argument = document.text_before_cursor.partition(" ")
        if name.startswith("/") and not space:
            for each, offer in self._commands.items():
                if each.startswith(name):
                    yield Completion(each, -len(name), display_meta=offer.summary)
        command = self._commands.get(name)
        if command and space:
            yield from (Completion(word, -len(argument)) for word in command.words() if word.startswith(argument))
        path = argument if command else document.get_word_before_cursor(WORD=True)
        if (space and command.takes_path) if command else path:
            yield from PathCompleter(expanduser=True).get_completions(Document(path), complete_event)


class PrivateHistory(FileHistory):
    """Readable by its owner only. A history that cannot be kept is no reason to lose the message."""

    def load_history_strings(self) -> Iterator[str]:
        with suppress(OSError):
            yield from super().load_history_strings()

    def store_string(self, string: str) -> None:
        with suppress(OSError, UnicodeError):
            path = Path(os.fsdecode(self.filename))
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            path.touch(mode=0o600)
            super().store_string(string)


def _bindings() -> KeyBindings:
    bindings = KeyBindings()

    @bindings.add("enter", filter=~is_searching)
    def send(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if buffer.document.char_before_cursor == "\\" and buffer.cursor_position:
            buffer.delete_before_cursor()
            buffer.insert_text("\n")
        else:
            buffer.validate_and_handle()

    @bindings.add("escape", "enter", filter=~is_searching)
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    return bindings


class Editor:
    def __init__(self, history: Path | None, commands: Mapping[str, Offer]) -> None:
        # Asking for the cursor's position serves only a toolbar, and stalls where the terminal does not answer.
        os.environ.setdefault("PROMPT_TOOLKIT_NO_CPR", "1")
        self._output = create_output(sys.stdout if sys.stdout.isatty() else sys.stderr)
        self._holds_keys = False
        self._session: PromptSession[str] = PromptSession(
            [("bold", "> ")],
            multiline=True,
            prompt_continuation=lambda width, line, is_wrapped: "" if is_wrapped else "  ",
            history=PrivateHistory(history) if history else InMemoryHistory(),
            completer=CommandCompleter(commands),
            complete_while_typing=False,
            key_bindings=_bindings(),
            input_processors=[TabsProcessor(char1=" ", char2=" ")],
            enable_open_in_editor=True,
            enable_suspend=True,
            tempfile_suffix=".md",
            input=keyboard(),
            output=self._output,
        )

    @contextmanager
    def holding_keys(self) -> Iterator[None]:
        """What is typed or pasted between reads then waits, unchanged, for the next one."""
        with holding_keys() as self._holds_keys:
            try:
                self._mark_pastes()
                yield
            finally:
                self._output.disable_bracketed_paste()
                self._output.flush()

    def read(self) -> str:
        """Raises EOFError at Ctrl-D, and KeyboardInterrupt at Ctrl-C."""
        return self._prompt(self._session)

    def confirm(self, question: str) -> bool:
        with suppress(EOFError):
            answer = self._prompt(PromptSession(f"{harmless(question)} [y/N] ", input=keyboard(), output=self._output))
            return answer.strip().lower() in ("y", "yes")
        return False

    def _prompt(self, session: PromptSession[str]) -> str:
        try:
            return session.prompt()
        finally:
            self._mark_pastes()

    def _mark_pastes(self) -> None:
        if self._holds_keys:
            self._output.enable_bracketed_paste()
            self._output.flush()
