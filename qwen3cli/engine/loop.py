"""The generation loop. Prefill, decode, checking a draft and batching are all the same step."""

import threading
import time
from collections.abc import Generator, Iterator

from qwen3cli.backends.base import Backend
from qwen3cli.engine.caches import CachePool
from qwen3cli.engine.generation import Generation
from qwen3cli.engine.speculation.speculator import Speculator
from qwen3cli.model.cache import KVCache, Span


class Loop:
    """Owns a backend and its caches. Several callers may be inside `run` at once: they take turns step by step."""

    def __init__(self, backend: Backend, context: int, speculator: Speculator | None = None) -> None:
        self.backend, self.context, self.speculator = backend, context, speculator or Speculator()
        self.caches = CachePool(backend, context)
        self.lock = threading.RLock()  # held for a step and the reading of its logits

    def run(self, waiting: Iterator[Generation | None], width: int = 1) -> Generator[None]:
        """Finish every generation, up to `width` at once, and yield after each step.

        A None in `waiting` means that nothing more should start before the next step.
        """
        active: dict[Generation, KVCache] = {}
        try:
            while self._admit(waiting, active, width) or active:
                if active:
                    with self.lock:
                        self._step(active)
                for generation in [each for each in active if each.finish_reason]:
                    self.caches.give_back(active.pop(generation))
                yield
        finally:
            for cache in active.values():
                self.caches.give_back(cache)
            self.caches.shrink()

    def _admit(self, waiting: Iterator[Generation | None], active: dict[Generation, KVCache], width: int) -> bool:
        """False once nothing is waiting. Prompts enter one at a time, so each can copy what the others prefilled."""
        if len(active) >= width or not all(generation.generated for generation in active):
            return True
        for generation in waiting:
            if generation:
                generation.started_at = time.perf_counter()
                with self.lock:  # the last token must run, to give logits
                    active[generation] = self.caches.take(generation.tokens[:-1], list(active.values()))
                generation.cached_tokens = generation.prefilled_tokens = len(active[generation].tokens)
            return True
        return False

    def _step(self, active: dict[Generation, KVCache]) -> None:
        spans: dict[Generation, Span] = {}
        draft: list[int] = []
        room, speculates = self.backend.step_tokens, False
        for generation, cache in active.items():
            pending = generation.tokens[len(cache.tokens) : len(cache.tokens) + room]
            is_caught_up = len(cache.tokens) + len(pending) == len(generation.tokens)
            # A draft uses the compute that one lone token leaves idle. A batch leaves none.
            if speculates := len(active) == len(pending) == 1 and is_caught_up and generation.settings.speculate:
                draft = self.speculator.draft(generation, min(generation.room, room, self.backend.step_outputs) - 1)
            if pending:
                spans[generation] = Span(cache, pending + draft, is_caught_up + len(draft))
                room -= len(pending)
        self.backend.run(list(spans.values()))

        first_row = 0
        for generation, span in spans.items():
            generation.prefilled_tokens = min(len(span.cache.tokens), generation.prompt_length)
            generation.steps += span.outputs > 0
            for row, drafted in zip(range(first_row, first_row + span.outputs), [*draft, None], strict=False):
                # Each token is sampled just as without a draft. A right guess only makes the next row valid.
                ids, logits = generation.candidates(self.backend, row)
                if speculates:
                    self.speculator.remember(generation, ids, logits)
                added = generation.accept(generation.sampler.choose(ids, logits, len(generation.tokens)))
                if generation.finish_reason or added != [drafted]:
                    span.cache.truncate(len(generation.tokens) - len(added))
                    break
            first_row += span.outputs
        if speculates:
            self.speculator.learn(generation)
