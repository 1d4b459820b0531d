"""From pieces of text to finished lines and an unfinished tail, at a cost that does not grow with the text."""

import re

from rich.console import Console
from rich.text import Text

from qwen3cli.terminal.markdown.code import Highlighter
from qwen3cli.terminal.markdown.prose import LIST_MARK, ProseLine
from qwen3cli.terminal.markdown.table import table_lines

FENCE = re.compile(rf"(?P<indent>\s*(?:{LIST_MARK})?)(?P<marks>`{{3,}}|~{{3,}})\s*(?P<language>[\w+#-]*)[^`]*")
RULE = re.compile(r" *([-*_])(?: *\1){2,} *")
INDENTED = re.compile(rf"(?: {{4}}|\t)(?!\s*{LIST_MARK})")
PAIRED_MARKS = [re.compile(each) for each in (r"`+", r"\*\*", r"(?<![* ])\*(?!\*)|(?<!\*)\*(?![* ])")]
PIECE = 320  # characters of an unfinished line that are rendered again for each frame
TABLE_PREVIEW_ROWS = 6


class MarkdownStream:
    """The finished lines are the same however the text is cut into pieces."""

    def __init__(self, console: Console, language: str | None = None) -> None:
        """With a `language`, all the text is code in it, and none is Markdown."""
        self._console = console
        self._line = ""
        self._prose: ProseLine | None = None  # set once the first rows of a long line have gone out
        self._code = None if language is None else Highlighter(language)
        self._fence: re.Match[str] | None = None
        self._table: list[str] = []
        self._in_list = False

    def push(self, text: str) -> list[Text]:
        """The lines that `text` finishes."""
        finished = []
        for number, part in enumerate(text.split("\n")):
            if number:
                finished += self._end_line()
            self._line += part
            finished += self._take_pieces()
        return finished

    def finish(self) -> list[Text]:
        return (self._end_line() if self._line else []) + self._end_table()

    def tail(self) -> list[Text]:
        """What is unfinished, as it looks for now."""
        lines = [Text(row[:PIECE]) for row in self._table[-TABLE_PREVIEW_ROWS:]]
        if not self._line:
            return lines
        if self._is_prose():
            return lines + self._rest_of_prose(self._prose_line())
        # Cut at whole rows, so that the text does not slide sideways as it grows.
        skipped = max(len(self._line) - PIECE, 0) // self._console.width * self._console.width
        shown = self._without_indent()[skipped:]
        return [*lines, self._code.line(shown, is_whole=False) if self._code else Text(shown)]

    def _is_prose(self) -> bool:
        is_indented_code = not self._in_list and INDENTED.match(self._line[:PIECE])
        return not (self._code or self._is_table_row() or is_indented_code)

    def _is_table_row(self) -> bool:
        return self._line[:PIECE].lstrip(" ").startswith("|")

    def _prose_line(self) -> ProseLine:
        return self._prose or ProseLine(self._console, self._line[:PIECE])

    def _rest_of_prose(self, prose: ProseLine) -> list[Text]:
        return prose.rows(self._line[prose.taken :])

    def _take_pieces(self) -> list[Text]:
        if len(self._line) <= PIECE or not self._is_prose():
            return []
        rows, self._prose = self._end_table(), self._prose_line()
        while len(self._line) > (start := self._prose.taken) + PIECE:
            rows += self._prose.take(_first_piece(self._line[start : start + PIECE]))
        return rows

    def _end_line(self) -> list[Text]:
        if self._code:
            lines = [self._code_line(self._code)]
        elif self._is_table_row():
            self._table.append(self._line)
            lines = []
        else:
            lines = self._end_table() + self._markdown_line()
        self._line, self._prose = "", None
        return lines

    def _markdown_line(self) -> list[Text]:
        if len(self._line) <= PIECE:
            if fence := FENCE.fullmatch(self._line):
                self._fence, self._code = fence, Highlighter(fence["language"])
                return [Text(self._line.strip(), "dim")]
            if RULE.fullmatch(self._line):
                return [Text("─" * self._console.width, "dim")]
        if not self._is_prose():
            return [Text(self._line)]
        prose = self._prose_line()
        self._in_list = prose.is_item or (self._in_list and not self._line[:1].strip())
        return self._rest_of_prose(prose)

    def _code_line(self, code: Highlighter) -> Text:
        line = self._without_indent()
        marks = line.strip()
        closes = self._fence and marks.startswith(self._fence["marks"]) and len(set(marks)) == 1
        if closes and not INDENTED.match(line):
            self._fence = self._code = None
            return Text(marks, "dim")
        return code.line(line, is_whole=True)

    def _without_indent(self) -> str:
        """A block inside a list is indented as a whole, which would spoil the copy."""
        indent = len(self._fence["indent"]) if self._fence else 0
        return self._line[:indent].lstrip() + self._line[indent:]

    def _end_table(self) -> list[Text]:
        rows, self._table = self._table, []
        return table_lines(self._console, rows) if rows else []


def _first_piece(source: str) -> str:
    """Up to the last space or wide full stop that lies outside all inline marks, if there is one."""
    for gap in reversed(list(re.finditer(r" |[。，](?=\w)", source))):
        head = source[: gap.end()]
        if all(len(marks.findall(head)) % 2 == 0 for marks in PAIRED_MARKS):
            return head
    return source
