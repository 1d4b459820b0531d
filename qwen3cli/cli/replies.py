"""Showing a reply as it comes: the answer on standard output, all else on standard error."""

import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import groupby
from typing import TYPE_CHECKING

from qwen3cli.cli.options import DisplayOptions
from qwen3cli.engine.reply import Reply
from qwen3cli.terminal.keyboard import holding_keys, was_pressed
from qwen3cli.terminal.output import counted, notice, show_progress, takes_escapes
from qwen3cli.terminal.writers import open_writer

if TYPE_CHECKING:
    from qwen3cli.engine.stream import Stream
    from qwen3cli.text.reply import Event

ANSWER_NOW_KEY, ANSWER_NOW_HINT = "\t", " (Tab: answer now)"
CUT_SHORT = {
    "length": "The reply was cut short by --max-tokens.",
    "context": "The reply was cut short because the context is full. Raise --context.",
    "repetition": "The reply was stopped because it kept repeating itself. Try --presence-penalty 1.5.",
}


def show_reply(
    stream: "Stream",
    display: DisplayOptions,
    *,
    hide_answer: bool = False,
    language: str | None = None,
    earlier: str = "",
) -> None:
    """The answer is Markdown unless it has a `language`, and goes on from `earlier`."""
    with closing(stream), holding_keys() as has_keys:
        for kind, events in groupby(_events(stream), lambda event: event.kind):
            if kind == "reasoning":
                _show_reasoning(stream, events, hide_answer or display.hide_thinking, has_keys)
            elif hide_answer:
                _show_aside(stream, ("" for _ in events), "Answering")
            else:
                with closing(open_writer(sys.stdout, language=language, earlier=earlier)) as writer:
                    for event in events:
                        writer.write(event.text)


def _events(stream: "Stream") -> Iterator["Event"]:
    generation = stream.generation
    events = stream.step()  # only now is it known how much of the prompt the cache holds
    if not generation.generated and takes_escapes(sys.stderr):
        shown, total = generation.cached_tokens, generation.prompt_length - generation.cached_tokens
        with show_progress(f"Reading {counted(total, 'token')}", total) as advance:
            while not generation.generated:
                advance(generation.prefilled_tokens - shown)
                shown, events = generation.prefilled_tokens, stream.step()
    yield from events or ()
    yield from stream


def _show_reasoning(stream: "Stream", events: Iterable["Event"], is_hidden: bool, has_keys: bool) -> None:
    def texts() -> Iterator[str]:
        for event in events:
            yield "" if is_hidden else event.text
            if has_keys and was_pressed(ANSWER_NOW_KEY):
                stream.answer_now()

    _show_aside(stream, texts(), "Thinking", ANSWER_NOW_HINT if has_keys else "")
    if not is_hidden and sys.stderr.isatty():
        notice("")


def _show_aside(stream: "Stream", texts: Iterable[str], activity: str, hint: str = "") -> None:
    """On standard error; on a terminal dim, and above a counter."""
    started = time.monotonic()

    def status() -> str:
        return f"{activity}: {counted(stream.generation.generated, 'token')}, {time.monotonic() - started:.0f} s{hint}"

    with closing(open_writer(sys.stderr, style="dim", status=status)) as writer:
        for text in texts:
            writer.write(text)


def report_ending(reply: Reply, stats: bool) -> None:
    if reply.finish_reason in CUT_SHORT:
        notice(CUT_SHORT[reply.finish_reason], "yellow")
    if stats:
        timings = reply.timings
        notice(
            f"load {timings.load_s:.2f} s | "
            f"prompt {len(reply.prompt_token_ids)} tokens ({reply.cached_tokens} cached), "
            f"{timings.prefill_tok_s:.0f} tok/s | first token {timings.first_token_s:.2f} s | "
            f"reply {len(reply.token_ids)} tokens, {timings.decode_tok_s:.1f} tok/s | seed {reply.seed}"
        )
