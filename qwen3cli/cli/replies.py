"""Showing a reply as it comes: the answer on standard output, all else on standard error."""

import sys
from typing import TYPE_CHECKING

from qwen3cli.engine.reply import Reply
from qwen3cli.terminal.output import harmless, notice, plain_console

if TYPE_CHECKING:
    from qwen3cli.engine.engine import Stream

CUT_SHORT = {
    "length": "The reply was cut short by --max-tokens.",
    "context": "The reply was cut short because the context is full. Raise --context.",
    "repetition": "The reply was stopped because it kept repeating itself. Try --presence-penalty 1.5.",
}


def show_reply(stream: "Stream") -> None:
    errors, last = plain_console(stderr=True), None
    try:
        for event in stream:
            if event.kind == "reasoning":
                errors.print(harmless(event.text), style="dim", end="")
            else:
                if last and last.kind == "reasoning":
                    errors.print("\n")
                print(harmless(event.text) if sys.stdout.isatty() else event.text, end="", flush=True)
            last = event
    finally:
        stream.close()
        if last and not last.text.endswith("\n"):
            print(file=sys.stdout if last.kind == "answer" else sys.stderr, flush=True)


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
