"""Reading the user's text from files and standard input."""

import io
import json
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TextIO

from qwen3cli.errors import Qwen3Error, UsageError

STANDARD_INPUT = Path("-")
MOST_CHARACTERS = 8_000_000  # about twice what the longest context holds
NAME_THE_ENCODING = "If it is text, name its encoding, as in --encoding cp1252."


def read_text(path: Path, encoding: str | None = None, advice: str = NAME_THE_ENCODING) -> str:
    """UTF-8 or UTF-16 unless an `encoding` is named, without a BOM, and with plain newlines."""
    with _opened(path, encoding, advice) as file:
        return _checked(file.read(MOST_CHARACTERS + 1), path)


def read_lines(path: Path, encoding: str | None = None, advice: str = NAME_THE_ENCODING) -> Iterator[str]:
    """Like `read_text`, a line at a time as they come. The limit is for each line."""
    with _opened(path, encoding, advice) as file:
        while line := file.readline(MOST_CHARACTERS + 1):
            yield _checked(line, path).removesuffix("\n")


def without_blank_ends(text: str) -> str:
    """The first line keeps its indent."""
    indent = text[: len(text) - len(text.lstrip())].rpartition("\n")[2]
    return indent + text.strip() if text.strip() else ""


def labelled(path: Path, text: str) -> str:
    """For a prompt in which the model must tell one file from another."""
    return text if path == STANDARD_INPUT else f"File {from_argument(path.name)}:\n{text}"


def from_argument(text: str) -> str:
    """In an ASCII locale, Python leaves the UTF-8 of the command line undecoded."""
    return text.encode(errors="surrogateescape").decode(errors="surrogateescape")


def check_encoding(encoding: str | None) -> None:
    try:
        b"a".decode(encoding or "ascii", "ignore")
    except (LookupError, UnicodeError):
        raise UsageError(f"There is no text encoding {encoding!r}. Try one such as cp1252, gbk or shift_jis.") from None


@contextmanager
def _opened(path: Path, encoding: str | None, advice: str) -> Iterator[TextIO]:
    check_encoding(encoding)
    try:
        with ExitStack() as stack:
            source = _standard_input() if path == STANDARD_INPUT else stack.enter_context(path.open("rb"))
            file = io.TextIOWrapper(source, encoding or json.detect_encoding(source.peek()[:4]))
            stack.callback(lambda: source.closed or file.detach())  # or else it would close standard input
            yield file
    except OSError as error:
        raise Qwen3Error(f"Cannot read {_name(path)}: {error.strerror}.") from error
    except UnicodeError as error:
        if not encoding and b"\0" in getattr(error, "object", b""):
            raise _binary(path) from None
        raise Qwen3Error(f"Cannot read {_name(path)} as {encoding or 'UTF-8 or UTF-16'}. {advice}") from None


def _standard_input() -> io.BufferedReader:
    source: Any = sys.stdin.buffer
    return source if hasattr(source, "peek") else io.BufferedReader(source)


def _checked(text: str, path: Path) -> str:
    if "\0" in text:
        raise _binary(path)
    if len(text) > MOST_CHARACTERS:
        raise Qwen3Error(f"Cannot use {_name(path)}: it is over the limit of {MOST_CHARACTERS:,} characters.")
    return text.removeprefix("\ufeff")


def _binary(path: Path) -> Qwen3Error:
    return Qwen3Error(f"Cannot use {_name(path)}: it is binary, not text.")


def _name(path: Path) -> str:
    return "standard input" if path == STANDARD_INPUT else str(path)
