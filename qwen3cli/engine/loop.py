"""The generation loop."""

import threading
import time
from collections.abc import Generator

from qwen3cli.backends.base import Backend
from qwen3cli.engine.generation import Generation
from qwen3cli.model.cache import KVCache, Span


class Loop:
    """Owns a backend and its caches. Several callers may be inside `run` at once: they take turns step by step."""

    def __init__(self, backend: Backend, context: int) -> None:
        self.backend, self.context = backend, context
        self.lock = threading.RLock()  # held for a step and the reading of its logits
        self._idle_caches = [backend.new_cache(context)]

    def run(self, generation: Generation) -> Generator[None]:
        """Yields after each step."""
        cache = self.take_cache(generation.tokens[:-1])  # the last token must run, to give logits
        generation.cached_tokens, generation.started_at = len(cache.tokens), time.perf_counter()
        try:
            while not generation.finish_reason:
                with self.lock:
                    self._step(generation, cache)
                yield
        finally:
            self.return_cache(cache)

    def take_cache(self, tokens: list[int]) -> KVCache:
        """A cache that holds as long a prefix of `tokens` as can be had."""
        with self.lock:
            cache = self._idle_caches.pop() if self._idle_caches else self.backend.new_cache(self.context)
        cache.truncate(cache.shared_prefix(tokens))
        return cache

    def return_cache(self, cache: KVCache) -> None:
        self._idle_caches = [cache]

    def forget_after(self, length: int) -> None:
        for cache in self._idle_caches:
            cache.truncate(length)

    def _step(self, generation: Generation, cache: KVCache) -> None:
        pending = generation.tokens[len(cache.tokens) :][: self.backend.step_tokens]
        is_last_chunk = len(cache.tokens) + len(pending) == len(generation.tokens)
        self.backend.run([Span(cache, pending, int(is_last_chunk))])
        generation.prefilled_tokens = min(len(cache.tokens), generation.prompt_length)
        if is_last_chunk:
            sampler = generation.sampler
            generation.accept(sampler.choose(*sampler.candidates(self.backend, 0), len(generation.tokens)))
