"""Holding an answer to a JSON Schema, token by token."""

import json
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from qwen3cli.errors import Qwen3Error, UsageError
from qwen3cli.text.tokenizer import Tokenizer

DEEPEST_NESTING = 100


def _grammar(schema: Mapping[str, Any]) -> str:
    if not isinstance(schema, Mapping):
        raise UsageError("A schema must be a JSON object.")
    level: list[Any] = [schema]
    for _ in range(DEEPEST_NESTING):
        containers = (each.values() if isinstance(each, Mapping) else each for each in level)
        level = [child for children in containers for child in children if isinstance(child, Mapping | list)]
    if level:
        raise UsageError(f"The schema is nested more than {DEEPEST_NESTING} levels deep.")
    try:
        # One fixed layout: free whitespace lets a small model pad for ever.
        return LLMatcher.grammar_from_json_schema(
            json.dumps(schema), overrides={"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        )
    except (TypeError, ValueError) as error:
        raise UsageError(f"The schema is not valid JSON: {error}.") from error


def _refuse(problem: str) -> None:
    if problem:
        raise UsageError(f"The schema is not supported: {problem.strip().splitlines()[0]}")


def check_schema(schema: Mapping[str, Any]) -> None:
    """Needs no model."""
    _refuse(LLMatcher.validate_grammar(_grammar(schema)))


class Constraint:
    """Where one answer stands in its schema."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def allowed(self) -> NDArray[np.bool_]:
        """For each token, whether it may come next. An end token may once the value is complete."""
        mask = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) != 0
        if self._matcher.is_error():
            raise Qwen3Error(f"The schema is too complex to follow: {self._matcher.get_error().splitlines()[0]}")
        return mask

    def consume(self, token: int) -> None:
        self._matcher.consume_token(token)


class SchemaCompiler:
    """Slow to make, so an engine keeps one."""

    def __init__(self, tokenizer: Tokenizer, end_tokens: Collection[int]) -> None:
        if not (ends := sorted(token for token in end_tokens if token < tokenizer.size)):
            raise Qwen3Error("A schema needs a model with an end token, and this one names none.")
        self._tokenizer = LLTokenizer(tokenizer.to_json(), tokenizer.size, ends, LLTokenizer.json_slices())

    def start(self, schema: Mapping[str, Any]) -> Constraint:
        matcher = LLMatcher(self._tokenizer, _grammar(schema), log_level=0)
        _refuse(matcher.get_error())
        return Constraint(matcher)
