"""A checkpoint's chat template, run in a sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.ext import Extension
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from qwen3cli.checkpoint.files import CHAT_TEMPLATE, TOKENIZER_CONFIG, read_json
from qwen3cli.errors import Qwen3Error

Message = Mapping[str, Any]


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own filter escapes for HTML


class _GenerationTag(Extension):
    """`{% generation %}` marks a reply for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012 (Jinja's own attribute)

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class ChatTemplate:
    """Renders as transformers does."""

    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(
            named_tokens, raise_exception=_raise, strftime_now=lambda form: datetime.now().strftime(form)
        )
        self._compile = cache(lambda: environment.from_string(source))  # so that a bad one fails only when it is used

    def render(self, messages: Sequence[Message], **variables: Any) -> str:
        try:
            return self._compile().render(messages=messages, **variables)
        except Exception as error:  # a template can fail in any way that Python can
            raise Qwen3Error(f"The checkpoint's chat template failed: {error}. --raw does without it.") from error


def read_template(folder: Path) -> tuple[ChatTemplate | None, dict[str, str]]:
    """The template if there is one, and the tokens that the tokenizer's config names, such as `eos_token`."""
    config = read_json(folder / TOKENIZER_CONFIG, optional=True)
    named = {
        key: value.get("content") if isinstance(value, dict) else value
        for key, value in config.items()
        if key.endswith("_token")
    }
    named_tokens = {key: value for key, value in named.items() if isinstance(value, str)}
    source = config.get("chat_template")
    if (path := folder / CHAT_TEMPLATE).exists():
        try:
            source = path.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise Qwen3Error(f"Cannot read {path} as UTF-8: {error}.") from error
    elif isinstance(source, list):
        source = next(
            (each.get("template") for each in source if isinstance(each, dict) and each.get("name") == "default"), None
        )
    return ChatTemplate(source, named_tokens) if isinstance(source, str) and source else None, named_tokens
