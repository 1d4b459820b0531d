"""The static KV cache, and the spans of tokens that make up a step."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass


class KVCache(ABC):
    """Keys and values of one sequence, allocated once. It knows which tokens they belong to."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.tokens: list[int] = []
        self.most_held = 0  # before any truncation

    def shared_prefix(self, tokens: Sequence[int]) -> int:
        """How many of `tokens`, from the first, are already here."""
        if self.tokens == tokens[: len(self.tokens)]:
            return len(self.tokens)
        pairs = zip(self.tokens, tokens, strict=False)
        return next((i for i, (held, token) in enumerate(pairs) if held != token), min(len(self.tokens), len(tokens)))

    def truncate(self, length: int) -> None:
        self.most_held = max(self.most_held, len(self.tokens))
        del self.tokens[length:]

    def copy_prefix(self, source: "KVCache", length: int) -> None:
        """Hold the first `length` tokens of `source`, and nothing else."""
        self.truncate(self.shared_prefix(source.tokens[:length]))
        self._copy(source, len(self.tokens), length)
        self.tokens = source.tokens[:length]

    def keep_branch(self, tokens: Sequence[int], nodes: Sequence[int]) -> None:
        """After a step on a tree of `tokens`, continue with the branch that goes through `nodes`."""
        start = len(self.tokens)
        for depth, node in enumerate(nodes):
            if node != depth:
                self._move(start + node, start + depth)
        self.tokens += [tokens[node] for node in nodes]

    @abstractmethod
    def _move(self, source_cell: int, cell: int) -> None: ...

    @abstractmethod
    def _copy(self, source: "KVCache", start: int, end: int) -> None: ...


@dataclass(frozen=True)
class Span:
    """Tokens that continue a cache. Prefill, decode, checking a draft and batching are all lists of these."""

    cache: KVCache
    tokens: Sequence[int]
    outputs: int  # how many of the last tokens need logits
    # For a tree of alternatives: the earlier token that each one follows, or -1 for the end of the cache.
    # A tree fills the cache's next cells like any span, but none of it counts until `keep_branch`.
    parents: Sequence[int] | None = None

    def branches(self) -> list[list[int]]:
        """For each token of a tree, the indices of its ancestors and its own."""
        branches: list[list[int]] = []
        for node, parent in enumerate(self.parents or ()):
            branches.append([*branches[parent], node] if parent >= 0 else [node])
        return branches

    def positions(self) -> Sequence[int]:
        if self.parents is None:
            return range(self.start, self.end)
        return [self.start + len(branch) - 1 for branch in self.branches()]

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
