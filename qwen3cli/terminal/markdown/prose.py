"""Lines of prose: headings, list items, quotes and paragraphs, with their inline styles."""

import re

from markdown_it import MarkdownIt
from rich.console import Console
from rich.text import Text

# Links, HTML, entities and backslashes stay as written, so that no address, type or formula loses a character.
INLINE = MarkdownIt("zero").enable(["backticks", "emphasis", "strikethrough"])
INLINE_STYLES = {"em": "italic", "strong": "bold", "s": "strike", "code": "cyan"}
MARKS = re.compile(r"[*_`~]")
OPERAND_END = re.compile(r"[A-Za-z0-9)\]/]")
LIST_MARK = r"(?:[-*+]|\d{1,9}[.)]) +"
LINE_START = re.compile(rf"(?P<indent> *)(?P<quote>(?:> )*)(?:(?P<heading>#{{1,6}}) +|(?P<item>{LIST_MARK}))?")
NARROWEST = 10


def inline(source: str) -> Text:
    if not MARKS.search(source):
        return Text(source)
    text, opened = Text(), list[int | None]()
    for token in INLINE.parseInline(source)[0].children or []:
        if token.nesting == 0:
            text.append(token.content, INLINE_STYLES.get(token.tag))
        elif token.nesting > 0:
            # 2*3*4 and __init__ are emphasis to Markdown, but not to whoever wrote them.
            is_literal = token.markup == "__" or OPERAND_END.match(text.plain[-1:])
            opened.append(None if is_literal else len(text))
            text.append(token.markup if is_literal else "")
        elif (start := opened.pop()) is None:
            text.append(token.markup)
        else:
            text.stylize(INLINE_STYLES[token.tag], start)
    return text


class ProseLine:
    """One line of source, wrapped at words. A long one is taken in pieces, and gives up its rows as they fill."""

    def __init__(self, console: Console, source: str) -> None:
        """`source` need only be the line's beginning, of which the first `taken` characters are marks."""
        start = LINE_START.match(source)
        assert start
        self._console, self.taken, self.is_item = console, start.end(), bool(start["item"])
        margin = Text.assemble(start["indent"], (start["quote"].replace(">", "▌"), "dim"))
        item = re.sub(r"^[-*+]", "•", start["item"] or "")
        self._margin, self._next_margin = margin + item, margin + " " * len(item)
        self._style = "" if not start["heading"] else "bold underline" if len(start["heading"]) <= 2 else "bold"
        self._last_row = Text()

    def rows(self, rest: str) -> list[Text]:
        """The rows still to come, were the line to end with `rest`."""
        return self._with_margins(self._wrap(rest))

    def take(self, piece: str) -> list[Text]:
        """The rows that `piece` fills."""
        *full, self._last_row = self._wrap(piece)
        rows = self._with_margins(full)
        self.taken += len(piece)
        if rows:
            self._margin = self._next_margin
        return rows

    def _wrap(self, source: str) -> list[Text]:
        added = inline(source)
        added.stylize(self._style)
        text, width = self._last_row + added, max(self._console.width - self._margin.cell_len, NARROWEST)
        if text.cell_len <= width:
            return [text]
        rows = list(text.wrap(self._console, width, overflow="fold"))
        if source.endswith(" ") and not rows[-1].plain.endswith(" "):
            rows[-1].append(" ")  # wrapping drops it from a full row, and the next piece needs it
        return rows

    def _with_margins(self, bare_rows: list[Text]) -> list[Text]:
        rows = [(self._next_margin if number else self._margin) + row for number, row in enumerate(bare_rows)]
        for row in rows:
            row.rstrip()
        return rows
