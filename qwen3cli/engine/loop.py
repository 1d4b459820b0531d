"""The generation loop. Prefill, decode, checking a draft and batching are all the same step."""

import threading
import time
from collections.abc import Generator, Iterator

from qwen3cli.backends.base import Backend
from qwen3cli.engine.caches import CachePool
from qwen3cli.engine.generation import Generation
from qwen3cli.engine.speculation.speculator import Draft, Speculator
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
        drafts = {generation: self._draft(generation, cache, len(active)) for generation, cache in active.items()}
        spans: dict[Generation, Span] = {}
        room = self.backend.step_tokens
        for generation, cache in active.items():
            if draft := drafts[generation]:
                spans[generation] = Span(cache, draft.tokens, len(draft.tokens), draft.parents)
            elif pending := generation.tokens[len(cache.tokens) : len(cache.tokens) + room]:
                is_caught_up = len(cache.tokens) + len(pending) == len(generation.tokens)
                spans[generation] = Span(cache, pending, int(is_caught_up))
                room -= len(pending)

        started, first_row = time.perf_counter(), 0
        self.backend.run(list(spans.values()))
        for generation, span in spans.items():
            generation.prefilled_tokens = min(len(span.cache.tokens), generation.prompt_length)
            outcomes = self._sample(generation, first_row, drafts[generation]) if span.outputs else {}
            if draft := drafts[generation]:
                span.cache.keep_branch(span.tokens, list(outcomes))
                self.speculator.learn(draft, outcomes, time.perf_counter() - started)
            first_row += span.outputs

    def _draft(self, generation: Generation, cache: KVCache, company: int) -> Draft | None:
        """A draft uses the arithmetic that one lone token leaves idle. A prompt or a batch leaves none."""
        if not generation.settings.speculate or company > 1 or len(generation.tokens) > len(cache.tokens) + 1:
            return None
        most = min(generation.room, self.backend.step_tokens, self.backend.step_outputs)
        return self.speculator.draft(generation, most, self.backend.largest_tree(len(cache.tokens)))

    def _sample(self, generation: Generation, first_row: int, draft: Draft | None) -> dict[int, int]:
        """Each token is sampled just as without a draft. Where the draft holds it, the next one's logits are ready."""
        generation.steps += 1
        outcomes: dict[int, int] = {}
        node: int | None = 0
        while node is not None:
            ids, logits = generation.candidates(self.backend, first_row + node)
            if draft:
                self.speculator.lookup(generation).remember(ids, logits)
            added = generation.accept(generation.sampler.choose(ids, logits, len(generation.tokens)))
            outcomes[node] = added[0]
            node = draft.child(node, added[0]) if draft and len(added) == 1 and not generation.finish_reason else None
        return outcomes
