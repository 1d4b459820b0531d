"""Code, highlighted a line at a time. It gains no margin, padding or line break, so it can be copied."""

from functools import lru_cache
from typing import Any

from rich.syntax import Syntax
from rich.text import Text

THEME = Syntax.get_theme("ansi_dark")  # the terminal's own palette, so it suits a light background too
LONGEST_HIGHLIGHTED = 1000  # some lexers are quadratic in the length of a line
SPANNING_TOKENS = (("Literal", "String"), ("Comment", "Multiline"))


@lru_cache
def _lexer(language: str) -> Any:
    return Syntax("", language).lexer if language else None


class Highlighter:
    def __init__(self, language: str) -> None:
        self._lexer = _lexer(language.lower())
        self._opening = ""  # the line that began a string or comment that is still open: all that a lexer needs

    def line(self, source: str, *, is_whole: bool) -> Text:
        text = Text(source)
        if self._lexer is None or len(source) > LONGEST_HIGHLIGHTED:
            return text
        position, token = -len(self._opening), tuple[str, ...]()
        for _, token, value in self._lexer.get_tokens_unprocessed(f"{self._opening}{source}\n"):
            start, position = max(position, 0), position + len(value)
            if position > 0 and token[:1] != ("Error",) and value.strip():  # a line alone may well look wrong
                text.stylize(THEME.get_style_for_token(token), start, position)
        if is_whole:
            self._opening = (self._opening or f"{source}\n") if token[:2] in SPANNING_TOKENS else ""
        return text
