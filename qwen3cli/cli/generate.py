"""`qwen3 generate`"""

import json
import sys
from dataclasses import asdict
from typing import Annotated

import typer

from qwen3cli.cli.options import DisplayOptions, ModelOptions, ReplyOptions
from qwen3cli.errors import UsageError


def generate(
    model: ModelOptions,
    options: ReplyOptions,
    display: DisplayOptions,
    prompt: Annotated[str | None, typer.Argument(help="Default: standard input.", show_default=False)] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text as it is, with no chat template.")] = False,
    ignore_eos: Annotated[bool, typer.Option("--ignore-eos", help="Go on past end tokens.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object instead of the answer.")] = False,
) -> None:
    """Answer one prompt. Standard output holds the answer and nothing else."""
    from qwen3cli.cli.replies import report_ending, show_reply

    settings = options.settings(raw=raw, ignore_eos=ignore_eos)
    if prompt is None and not sys.stdin.isatty():
        prompt = sys.stdin.read()
    if not prompt:
        raise UsageError('Give a prompt: qwen3 generate "Why is the sky blue?"')
    engine = model.load()
    if as_json:
        reply = engine.generate(prompt, **settings)
        print(json.dumps(asdict(reply), ensure_ascii=sys.stdout.isatty()))
    else:
        show_reply(stream := engine.stream(prompt, **settings))
        reply = stream.reply
    report_ending(reply, display.stats)
