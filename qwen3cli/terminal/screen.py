"""Printing lines for good, with a short tail below them that is drawn again and again."""

from collections.abc import Iterable, Iterator, Sequence

from rich.console import Console
from rich.segment import Segment, Segments
from rich.text import Text

TALLEST_TAIL = 12
# Steps right first: in the top corner, tmux takes erasing downwards for a clear screen, and keeps a copy.
ERASE_TAIL = Segment("\r\x1b[K\x1b[C\x1b[J\r")
WRAP_OFF, WRAP_ON = Segment("\x1b[?7l"), Segment("\x1b[?7h")


class Screen:
    """The cursor rests at the start of the tail, so that erasing it is right however a resize has reflowed it."""

    def __init__(self, console: Console, style: str = "") -> None:
        self._console, self._style = console, console.get_style(style or "none")

    def draw(self, finished: Iterable[Text], tail: Sequence[Text]) -> None:
        segments = [ERASE_TAIL]
        for line in finished:
            segments += [*self._render(line), Segment.line()]
        width, height = self._console.size
        if rows := [row for line in tail for row in self._fold(line, width)][-min(TALLEST_TAIL, height // 2 or 1) :]:
            # Without wrapping, a row is one row even where the terminal finds an emoji wider than we do.
            segments.append(WRAP_OFF)
            for row in rows:
                segments += [*self._render(row), Segment.line()]
            segments[-1:] = [Segment("\r" + "\x1b[A" * (len(rows) - 1)), WRAP_ON]
        self._console.print(Segments(segments), end="")

    def _render(self, line: Text) -> Iterator[Segment]:
        style = self._style + self._console.get_style(line.style or "none")
        return iter(Segment.apply_style(line.render(self._console), style))

    def _fold(self, line: Text, width: int) -> Iterable[Text]:
        return [line] if line.cell_len <= width else line.wrap(self._console, width, overflow="fold")
