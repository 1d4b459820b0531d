"""A loaded model, ready to generate."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

import torch

from qwen3cli.engine.generation import Generation
from qwen3cli.engine.loop import Loop
from qwen3cli.engine.reply import Reply
from qwen3cli.engine.sampler import Sampler
from qwen3cli.engine.settings import QWEN_ANSWERING, QWEN_THINKING, Sampling, Settings
from qwen3cli.errors import Qwen3Error, UsageError
from qwen3cli.text.prompts import Prompt, Prompter, Style, check_messages
from qwen3cli.text.reply import Event, ReplyParser
from qwen3cli.text.template import Message

PromptSource = str | Sequence[Message]


class Stream(Iterator[Event]):
    """A reply's events as they come. Nothing runs between calls of `next`, so it can be abandoned at any point."""

    def __init__(self, engine: "Engine", generation: Generation) -> None:
        self._engine, self.generation = engine, generation
        self._steps = engine.loop.run(generation)
        self._delivered = 0

    def step(self) -> list[Event] | None:
        """The events of one more step, which may be none. None once the reply is over."""
        if self._delivered == len(self.generation.events) and next(self._steps, self) is self:
            return None
        events, self._delivered = self.generation.events[self._delivered :], len(self.generation.events)
        return events

    def __next__(self) -> Event:
        while self._delivered == len(self.generation.events):
            next(self._steps)
        self._delivered += 1
        return self.generation.events[self._delivered - 1]

    def answer_now(self) -> None:
        """End the reasoning at the next step. Any thread may call this."""
        self.generation.wants_answer = True

    def close(self) -> None:
        self._steps.close()

    @property
    def reply(self) -> Reply:
        """All of it so far."""
        return self.generation.reply(self._engine.load_s)


class Engine:
    """Made by `qwen3cli.load`. It may be shared between threads."""

    def __init__(self, name: str, loop: Loop, prompter: Prompter, sampling: Sampling, load_s: float) -> None:
        self.name, self.loop, self.prompter, self.load_s = name, loop, prompter, load_s
        self.backend, self.context = loop.backend, loop.context
        self._checkpoint_sampling = sampling

    def generate(self, prompt: PromptSource, **settings: Any) -> Reply:
        """Reply to a text or a list of messages. The keywords are those of `Settings`."""
        with closing(self.stream(prompt, **settings)) as stream:
            while stream.step() is not None:
                pass
        return stream.reply

    def stream(self, prompt: PromptSource, **settings: Any) -> Stream:
        """Like `generate`, as reasoning and answer events."""
        chosen = Settings(**settings)
        return Stream(self, self.prepare(self.encode(prompt, chosen), chosen))

    def logits(self, token_ids: Sequence[int]) -> torch.Tensor:
        """float32 [tokens, vocabulary], through the loaded backend and the full head."""
        tokens = [int(token) for token in token_ids]
        self._check_length(len(tokens), reserve=0)
        with self.loop.lock:
            return torch.cat(list(self.backend.score(self.backend.new_cache(len(tokens)), tokens)))

    def encode(self, prompt: PromptSource, settings: Settings) -> Prompt:
        if settings.raw:
            if not isinstance(prompt, str):
                raise UsageError("--raw takes a text, not messages.")
            return self.prompter.raw(prompt)
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        check_messages(messages)
        if settings.system is not None and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": settings.system}, *messages]
        return self.prompter.chat(messages, settings.think)

    def default_sampling(self, thinking: bool) -> Sampling:
        if self.prompter.style in (Style.HYBRID, Style.THINKING):
            return QWEN_THINKING if thinking else QWEN_ANSWERING
        return self._checkpoint_sampling

    def prepare(self, prompt: Prompt, settings: Settings) -> Generation:
        self._check_length(len(prompt.ids), reserve=1)
        tokenizer = self.prompter.tokenizer
        seed = secrets.randbits(32) if settings.seed is None else settings.seed
        vocabulary = min(tokenizer.size, self.backend.config.vocab_size)
        sampler = Sampler(settings.sampling(self.default_sampling(prompt.thinking)), seed, prompt.ids, vocabulary)
        parser = ReplyParser(tokenizer, prompt, settings.stop)
        return Generation(prompt.ids, settings, sampler, parser, self.prompter.end_tokens, self.context)

    def _check_length(self, tokens: int, reserve: int) -> None:
        if not tokens:
            raise UsageError("The prompt is empty.")
        if tokens + reserve > self.context:
            limit = self.backend.config.max_position_embeddings
            way_out = (
                "Raise --context"
                if tokens + reserve <= limit
                else f"Shorten it: --context can be at most {limit} for this model"
            )
            raise Qwen3Error(
                f"The prompt has {tokens} tokens, and the context holds {self.context}, the reply included. {way_out}."
            )
