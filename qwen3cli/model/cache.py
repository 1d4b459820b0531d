"""The static KV cache, and the spans of tokens that make up a step."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass


class KVCache(ABC):
    """Keys and values of one sequence, allocated once. It knows which tokens they belong to."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.tokens: list[int] = []

    def shared_prefix(self, tokens: Sequence[int]) -> int:
        """How many of `tokens`, from the first, are already here."""
        pairs = zip(self.tokens, tokens, strict=False)
        return next((i for i, (held, token) in enumerate(pairs) if held != token), min(len(self.tokens), len(tokens)))

    def truncate(self, length: int) -> None:
        del self.tokens[length:]

    def copy_prefix(self, source: "KVCache", length: int) -> None:
        """Hold the first `length` tokens of `source`, and nothing else."""
        self.truncate(self.shared_prefix(source.tokens[:length]))
        self._copy(source, len(self.tokens), length)
        self.tokens = source.tokens[:length]

    @abstractmethod
    def _copy(self, source: "KVCache", start: int, end: int) -> None: ...


@dataclass(frozen=True)
class Span:
    """Tokens that continue a cache. Prefill, decode, checking a draft and batching are all lists of these."""

    cache: KVCache
    tokens: Sequence[int]
    outputs: int  # how many of the last tokens need logits

    @property
    def start(self) -> int:
        return len(self.cache.tokens)

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


def output_rows(spans: Sequence[Span]) -> list[int]:
    """Which tokens of a step need logits, counted through all its spans."""
    rows: list[int] = []
    end = 0
    for span in spans:
        end += len(span.tokens)
        rows += range(end - span.outputs, end)
    return rows
