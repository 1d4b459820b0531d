"""`qwen3 chat`"""

import sys

from qwen3cli.cli.command import report
from qwen3cli.cli.options import DisplayOptions, ModelOptions, ReplyOptions
from qwen3cli.errors import Qwen3Error


def chat(model: ModelOptions, options: ReplyOptions, display: DisplayOptions) -> None:
    """Talk with the model. Ctrl-C stops a reply, and Ctrl-D leaves."""
    from qwen3cli.cli.replies import report_ending, show_reply

    settings, engine = options.settings(), model.load()
    messages: list[dict[str, str]] = []
    while True:
        try:
            text = input("> " if sys.stdin.isatty() else "")
            if not text.strip():
                continue
            question = {"role": "user", "content": text}
            show_reply(stream := engine.stream([*messages, question], **settings))
            messages += [question, {"role": "assistant", "content": stream.reply.text, "reasoning_content": ""}]
            report_ending(stream.reply, display.stats)
        except EOFError:
            return
        except (KeyboardInterrupt, Qwen3Error) as error:
            if not sys.stdin.isatty():
                raise
            report(error) if isinstance(error, Qwen3Error) else print()
