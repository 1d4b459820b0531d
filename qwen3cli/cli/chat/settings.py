"""The settings that /set shows and changes. They are named after their flags."""

from dataclasses import replace
from typing import Any

from pydantic import TypeAdapter, ValidationError

from qwen3cli.cli.chat.session import Session
from qwen3cli.engine.settings import NUMBERS
from qwen3cli.errors import UsageError

SWITCHES = ("think", "speculate", "hide_thinking", "stats")
SETTINGS = {field.replace("_", "-"): field for field in (*NUMBERS, *SWITCHES)}


def change_setting(session: Session, name: str, word: str) -> None:
    field = SETTINGS[name]
    holder = session.display if hasattr(session.display, field) else session.settings
    kind, _, expected = NUMBERS.get(field, (bool, None, "on or off"))
    try:
        value = getattr(type(holder), field) if word == "default" else TypeAdapter(kind).validate_strings(word)
    except ValidationError:
        raise UsageError(f"{name} must be {expected}, or default, not {word!r}.") from None
    if holder is session.display:
        session.display = replace(session.display, **{field: value})
    else:
        session.change(**{field: value})


def describe_settings(session: Session) -> dict[str, str]:
    """With the defaults that the next message would get, since those follow the mode."""
    conversation, engine = session.conversation, session.engine
    messages = [*conversation.messages(conversation.turns), {"role": "user", "content": ""}]
    thinking = engine.encode(messages, session.settings).thinking
    defaults = vars(engine.default_sampling(thinking)) | {"think": thinking}
    values = vars(session.settings) | vars(session.display)
    return {name: _described(values[field], defaults.get(field)) for name, field in SETTINGS.items()}


def _described(value: Any, default: Any) -> str:
    if value is None:
        return "default" if default is None else f"{_described(default, None)} (default)"
    return ("on" if value else "off") if isinstance(value, bool) else str(value)
