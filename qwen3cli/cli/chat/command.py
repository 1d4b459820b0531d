"""`qwen3 chat`"""

import sys
from dataclasses import replace
from typing import Annotated

import typer

from qwen3cli.cli.conversations import complete_conversation
from qwen3cli.cli.options import DisplayOptions, Draft, Encoding, ModelOptions, ReplyOptions
from qwen3cli.cli.text_input import check_encoding
from qwen3cli.errors import Qwen3Error, UsageError


def chat(
    model: ModelOptions,
    options: ReplyOptions,
    display: DisplayOptions,
    latest: Annotated[bool, typer.Option("-c", "--continue", help="Go on with the latest conversation.")] = False,
    resume: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Go on with this conversation.", autocompletion=complete_conversation),
    ] = None,
    no_save: Annotated[
        bool, typer.Option("--no-save", help="Write neither the conversation nor the input history.")
    ] = False,
    encoding: Encoding = None,
    draft: Draft = None,
) -> None:
    """Talk with the model. /help lists the commands and keys."""
    from qwen3cli.cli.chat.loop import run_on_lines, run_on_terminal
    from qwen3cli.cli.chat.session import Session
    from qwen3cli.engine.conversation_store import ConversationFile, saved_names

    settings = options.settings()
    check_encoding(encoding)
    if latest and resume is not None:
        raise UsageError("Give either --continue or --resume.")
    if latest and (resume := next(iter(saved_names()), None)) is None:
        raise Qwen3Error("There is no saved conversation to continue. Start one with `qwen3 chat`.")
    file = ConversationFile(resume)
    saved = None if resume is None else file.read()
    if saved and not model.model:
        model = replace(model, model=saved.model)

    def start() -> Session:
        return Session(model.load(draft), settings, display, encoding, saved, None if no_save else file)

    if sys.stdin.isatty():
        run_on_terminal(start, keeps_history=not no_save)
    else:
        run_on_lines(start())
