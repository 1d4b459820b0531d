"""A finished reply."""

from dataclasses import dataclass
from typing import Literal

FinishReason = Literal["stop", "length", "context", "repetition"]


class Timings(dict[str, float]):
    """load_s, first_token_s, prefill_tok_s and decode_tok_s, by key as in the JSON or by attribute."""

    def __getattr__(self, name: str) -> float:
        if name not in self:
            raise AttributeError(name)
        return self[name]


@dataclass(frozen=True)
class Reply:
    text: str
    reasoning: str
    finish_reason: FinishReason | None  # None while the reply is unfinished
    seed: int
    prompt_token_ids: list[int]
    token_ids: list[int]  # all that was generated, an end token included
    cached_tokens: int
    timings: Timings
