"""`qwen3 conversations`"""

from datetime import datetime
from typing import Annotated

import typer

from qwen3cli.errors import Qwen3Error
from qwen3cli.terminal.output import excerpt, notice


def complete_conversation(incomplete: str) -> list[str]:
    from qwen3cli.engine.conversation_store import saved_names

    return [name for name in saved_names() if name.startswith(incomplete)]


def conversations(
    delete: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="Delete this conversation. Repeatable.", autocompletion=complete_conversation
        ),
    ] = None,
) -> None:
    """List the saved conversations, or delete some."""
    from qwen3cli.engine.conversation_store import ConversationFile

    if not delete:
        print_conversations()
    for file in [ConversationFile(name) for name in delete or ()]:
        file.delete()
        notice(f"Deleted {file.name}.")


def print_conversations() -> None:
    from qwen3cli.engine.conversation_store import ConversationFile, saved_names
    from qwen3cli.terminal.tables import print_table

    rows = []
    for file in map(ConversationFile, saved_names()):
        try:
            saved = file.read()
        except Qwen3Error as error:
            notice(str(error), "yellow")
            rows.append((file.name, "", "", "(cannot be read)"))
            continue
        changed = f"{datetime.fromtimestamp(file.path.stat().st_mtime):%Y-%m-%d %H:%M}"
        opening = excerpt(saved.turns[0].question, 32) if saved.turns else ""
        rows.append((file.name, changed, str(len(saved.turns)), opening))
    if rows:
        print_table(("name", "changed", "turns", "first message"), rows, numbers=["turns"])
    else:
        notice("There are no saved conversations.")
