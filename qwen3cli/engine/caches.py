"""The KV caches of an engine: one for each reply in progress, and one kept for the next prompt."""

from collections.abc import Sequence

from qwen3cli.backends.base import Backend
from qwen3cli.model.cache import KVCache

WORTH_COPYING = 8  # tokens


class CachePool:
    def __init__(self, backend: Backend, capacity: int) -> None:
        self._backend, self._capacity = backend, capacity
        self._idle = [backend.new_cache(capacity)]

    def take(self, tokens: Sequence[int], in_use: Sequence[KVCache] = ()) -> KVCache:
        """A cache that holds as long a prefix of `tokens` as any other, idle or `in_use`."""
        cache = self._idle.pop() if self._idle else self._backend.new_cache(self._capacity)
        cache.truncate(cache.shared_prefix(tokens))
        for other in (*self._idle, *in_use):
            if (shared := other.shared_prefix(tokens)) >= len(cache.tokens) + WORTH_COPYING:
                cache.copy_prefix(other, shared)
        return cache

    def give_back(self, cache: KVCache) -> None:
        self._idle.append(cache)

    def shrink(self) -> None:
        del self._idle[:-1]

    def forget_after(self, length: int) -> None:
        for cache in self._idle:
            cache.truncate(length)
