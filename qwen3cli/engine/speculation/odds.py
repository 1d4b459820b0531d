"""How often guesses of each kind have come true."""

from collections.abc import Hashable
from typing import NamedTuple

PRIOR_WEIGHT = 6.0  # a guesser's own estimate counts as this many trials
MEMORY = 0.995


class Guess(NamedTuple):
    token: int
    estimate: float  # the guesser's own idea of the chance
    kind: Hashable  # guesses of one kind are taken to be off by the same factor


class Odds:
    def __init__(self) -> None:
        self._records: dict[Hashable, tuple[float, float]] = {}  # hits, and the hits that were promised

    def chance(self, guess: Guess) -> float:
        hits, promised = self._records.get(guess.kind, (0.0, 0.0))
        prior = PRIOR_WEIGHT * guess.estimate
        return min(0.99, guess.estimate * (hits + prior) / (promised + prior))

    def record(self, guess: Guess, came_true: bool) -> None:
        hits, promised = self._records.get(guess.kind, (0.0, 0.0))
        self._records[guess.kind] = (hits * MEMORY + came_true, promised * MEMORY + guess.estimate)
