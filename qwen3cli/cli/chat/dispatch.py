"""Telling a command from a message."""

import difflib
import re

from qwen3cli.cli.chat.session import Session
from qwen3cli.cli.chat.slash_commands import COMMANDS, THINK_WORDS
from qwen3cli.errors import UsageError

SHAPE = re.compile(r"(?P<name>/[a-z_?]+)(?: +(?P<argument>.*))?", re.IGNORECASE | re.DOTALL)
ALIASES = {"/?": "/help", "/quit": "/exit", "/bye": "/exit", "/no_think": "/think off"}
LIKE_A_COMMAND = 0.8


def obey(session: Session, text: str) -> None:
    """Run a command, or send a message. Raises EOFError to end the chat."""
    if command := _parse_command(text):
        COMMANDS[command[0]].run(session, command[1])
    elif text.strip():
        session.send(text[1:] if text.startswith("/") and SHAPE.fullmatch(text[1:]) else text)


def _parse_command(text: str) -> tuple[str, str] | None:
    """Its name and its argument. A path, several lines, and Qwen's switch before a question are messages."""
    line = text.rstrip(" \t")
    if not (parts := SHAPE.fullmatch(ALIASES.get(line.lower(), line))):
        return None
    name, argument = parts["name"].lower(), parts["argument"] or ""
    is_soft_switch = name == "/no_think" or (name == "/think" and argument.lower() not in ("", *THINK_WORDS))
    if is_soft_switch or ("\n" in argument and (name != "/system" or argument.startswith("\n"))):
        return None
    as_text = f"To send it as text, write /{name}."
    if name not in COMMANDS:
        similar = difflib.get_close_matches(name, COMMANDS, n=1, cutoff=LIKE_A_COMMAND)
        if argument and not similar:
            return None
        guess = f"Did you mean {similar[0]}?" if similar else "/help lists them."
        raise UsageError(f"There is no command {name}. {guess} {as_text}")
    expected = COMMANDS[name].argument
    if argument and not expected:
        raise UsageError(f"{name} takes nothing after it. {as_text}")
    if not argument and expected[:1].isalpha():
        raise UsageError(f"{name} needs a {expected.lower()} after it.")
    return name, argument
