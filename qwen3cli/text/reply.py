"""From generated tokens to reasoning and answer text, as they arrive."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from qwen3cli.text.prompts import END_THINK, THINK, Prompt
from qwen3cli.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Event:
    """A piece of a reply. It never ends inside a character."""

    kind: Literal["reasoning", "answer"]
    text: str


class StopStrings:
    """Lets text through until a stop string, and holds back what may be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held = stops, ""
        self.found = False

    def push(self, text: str) -> str:
        text = self._held + text
        # The one that is complete first wins, so the result does not depend on how the text was cut.
        if matches := [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.found, self._held = True, ""
            return text[: min(matches)[1]]
        starts = range(max(0, len(text) - max(map(len, self._stops), default=0)), len(text))
        hold = next((i for i in starts if any(stop.startswith(text[i:]) for stop in self._stops)), len(text))
        self._held = text[hold:]
        return text[:hold]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


class ReplyParser:
    """The think tags count only as tokens, and <think> only at the start. The newlines around them are dropped."""

    def __init__(self, tokenizer: Tokenizer, prompt: Prompt, stops: Sequence[str]) -> None:
        self._decoder, self._stops = tokenizer.streaming_decoder(), StopStrings(stops)
        self._think, self._end_think = tokenizer.control_ids.get(THINK), tokenizer.control_ids.get(END_THINK)
        self.in_reasoning = prompt.starts_in_reasoning
        self._after_tag = prompt.starts_reply and prompt.starts_in_reasoning
        self.may_start_reasoning = prompt.starts_reply and not prompt.starts_in_reasoning
        self._newlines = ""  # held back, in case the reasoning ends here

    @property
    def stopped(self) -> bool:
        return self._stops.found

    def push(self, token: int) -> list[Event]:
        opens, self.may_start_reasoning = self.may_start_reasoning and token == self._think, False
        if opens or (self.in_reasoning and token == self._end_think):
            events = self._route(self._decoder.flush())
            self.in_reasoning, self._after_tag = opens, True
            return events
        return self._route(self._decoder.push(token))

    def finish(self) -> list[Event]:
        if self.stopped:
            return []
        events = self._route(self._decoder.flush())
        return [*events, Event("answer", rest)] if (rest := self._stops.flush()) else events

    def _route(self, text: str) -> list[Event]:
        if self._after_tag:
            text = text.lstrip("\n")
            self._after_tag = not text
        if not self.in_reasoning:
            return [Event("answer", text)] if (text := self._stops.push(text)) else []
        text = self._newlines + text
        shown = text.rstrip("\n")
        self._newlines = text[len(shown) :]
        return [Event("reasoning", shown)] if shown else []
