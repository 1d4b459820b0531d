"""Tables, all in one style."""

import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import JustifyMethod
from rich.table import Column, Table
from rich.text import Text

from qwen3cli.terminal.output import harmless, plain_console

UNLIMITED_WIDTH = 10_000


def make_table(headings: Sequence[Text], rows: Iterable[Sequence[Text]], justify: Sequence[JustifyMethod]) -> Table:
    """Cells are folded where they do not fit, never cut."""
    columns = (Column(heading, justify=side, overflow="fold") for heading, side in zip(headings, justify, strict=True))
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for row in rows:
        table.add_row(*row)
    return table


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]], numbers: Sequence[str] = ()) -> None:
    """The columns named in `numbers` are aligned right. In a pipe each row is one line."""
    console = plain_console()
    if not sys.stdout.isatty():
        console.width = UNLIMITED_WIDTH
    heading_cells, *cells = ([Text(harmless(cell)) for cell in row] for row in (headings, *rows))
    table = make_table(heading_cells, cells, ["right" if heading in numbers else "left" for heading in headings])
    table.columns[0].no_wrap = True  # names are there to be copied
    console.print(table, soft_wrap=False)
