"""Tables, which can be laid out only once their last row is known."""

import re

from rich.console import Console, JustifyMethod
from rich.text import Text

from qwen3cli.terminal.markdown.prose import inline
from qwen3cli.terminal.tables import make_table

SEPARATOR = re.compile(r"(?<!\\)\|")
RULE = re.compile(r":?-+:?")
NARROWEST_COLUMN = 8


def table_lines(console: Console, source: list[str]) -> list[Text]:
    """The source itself if it is no table, or if the terminal has no room for one."""
    rows = [_cells(line) for line in source]
    is_table = len(rows) > 1 and all(RULE.fullmatch(cell) for cell in rows[1])
    if not is_table or (columns := max(map(len, rows))) * NARROWEST_COLUMN > console.width:
        return [Text(line) for line in source]
    headings, rules, *body = (row + [""] * (columns - len(row)) for row in rows)
    table = make_table(
        [inline(cell) for cell in headings],
        ([inline(cell) for cell in row] for row in body),
        [_alignment(rule) for rule in rules],
    )
    lines = [
        Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        for segments in console.render_lines(table, pad=False)
    ]
    for line in lines:
        line.rstrip()
    return lines


def _cells(line: str) -> list[str]:
    inner = line.strip().removeprefix("|").removesuffix("|")
    return [cell.strip().replace("\\|", "|") for cell in SEPARATOR.split(inner)]


def _alignment(rule: str) -> JustifyMethod:
    return "left" if not rule.endswith(":") else "center" if rule.startswith(":") else "right"
