"""`qwen3 models`, `qwen3 pull` and `qwen3 rm`"""

import sys
from dataclasses import replace
from typing import Annotated

import typer

from qwen3cli.cli.options import ModelOptions, complete_model, complete_stored_model
from qwen3cli.errors import Qwen3Error, UsageError
from qwen3cli.terminal.output import notice


def models() -> None:
    """List the known Qwen3 models and those on disk, with their sizes and whether they fit this machine."""
    from qwen3cli.engine.survey import survey_models
    from qwen3cli.terminal.tables import print_table

    rows = [
        (each.name, _size(each.checkpoint_bytes), _size(each.disk_bytes), each.state, each.fit)
        for each in survey_models()
    ]
    print_table(("model", "size", "on disk", "state", "fits"), rows, numbers=("size", "on disk"))
    if sys.stdout.isatty():
        notice("\n-m also takes short names, such as 0.6b, 8b-base or 4b-instruct.")


def pull(
    options: ModelOptions,
    name: Annotated[
        str | None,
        typer.Argument(metavar="[MODEL]", help="As for -m.", autocompletion=complete_model, show_default=False),
    ] = None,
) -> None:
    """Download and prepare a model, so that its first use starts at once."""
    if name and options.model:
        raise UsageError("Name the model once: as the argument, or with -m.")
    engine = replace(options, model=name or options.model).load()
    notice(f"{engine.name} is ready, in {engine.backend.dtype} on the {engine.backend.device} device.", "none")


def rm(
    names: Annotated[
        list[str],
        typer.Argument(
            metavar="MODEL...", help="As for -m, or as `models` lists it.", autocompletion=complete_stored_model
        ),
    ],
    keep_download: Annotated[bool, typer.Option("--keep-download", help="Delete only the packed weights.")] = False,
    yes: Annotated[bool, typer.Option("-y", "--yes", help="Do not ask first.")] = False,
) -> None:
    """Delete a model's download and packed weights. A folder of your own is never deleted."""
    from qwen3cli.checkpoint.inventory import find_stored

    found = dict.fromkeys(holding for name in names for holding in find_stored(name).holdings)
    if not (holdings := [each for each in found if not (keep_download and each.is_download)]):
        raise Qwen3Error("There are no packed weights to delete.")
    notice("This deletes:", "none")
    for holding in holdings:
        what = "the download, which other programs may share" if holding.is_download else "packed weights"
        notice(f"{_size(holding.size):>9}  {holding.path} ({what})", "none")
    if not (yes or _agrees()):
        raise Qwen3Error("Nothing was deleted. Answer y, or pass --yes.")
    for holding in holdings:
        holding.delete()
    notice(f"Freed {_size(sum(holding.size for holding in holdings))}.", "none")


def _agrees() -> bool:
    """A script is never asked: it could wait for ever."""
    return sys.stdin.isatty() and typer.confirm("Delete?", err=True)


def _size(count: int | None) -> str:
    from rich.filesize import decimal

    return "" if count is None else decimal(count)
