"""Real prompts of four kinds, timed with and without speculation. Random weights would prove nothing here."""

import itertools
import math
from dataclasses import dataclass

from qwen3cli.engine.engine import Engine

TEMPERATURE = 0.7
REPLY_TOKENS = 300

_FUNCTION = """def load_scores(path):
    scores = {}
    with open(path) as handle:
        for line in handle:
            name, value = line.strip().split(",")
            if name not in scores:
                scores[name] = []
            scores[name].append(float(value))
    return {name: sum(values) / len(values) for name, values in scores.items()}
"""
_NOTICE = (
    "Dear residents, the water in our building will be turned of on Thursday between nine and noon, because the "
    "plumbers must replace a valve in the celler. Please fill a few bottles the evening before, and do not run the "
    "washing machine during that time. If the water looks brown afterwords, let it run for a minute. We are sorry "
    "for the trouble, and thank you for you're patience."
)
_SETTINGS = """{
  "name": "inventory-service",
  "port": 8080,
  "database": {"host": "db.internal", "user": "inventory", "pool_size": 10, "timeout_seconds": 30},
  "logging": {"level": "info", "file": "inventory.log", "rotate_daily": true},
  "features": ["search", "export", "audit_trail"]
}"""

WORKLOAD = {
    "chat": [
        "What would be a good hobby for someone who works at a desk all day, and why?",
        "Explain how the seasons come about.",
        "Write a short story about a baker who cannot sleep.",
    ],
    "code": [
        "Write a Python class for a queue with enqueue, dequeue, peek and size, and unit tests for it.",
        "Write a Python function that checks whether the brackets in a string are balanced.",
        "Write a JavaScript function that groups an array of objects by a key, with an example.",
    ],
    "maths": [
        "A shop sells pens at 3 for $2 and notebooks at $4 each. What do 12 pens and 5 notebooks cost? Show each step.",
        "Solve the system 2x + y = 11 and x - y = 1, step by step.",
        "Expand (x + 2)(x - 3)(x + 4), step by step.",
    ],
    "editing": [
        f"Add type hints to this function, and change nothing else:\n\n{_FUNCTION}",
        f"Correct the spelling, and give me the whole notice again:\n\n{_NOTICE}",
        f"Change the port to 9090 and the log level to debug. Give me the whole file:\n\n{_SETTINGS}",
    ],
}


@dataclass
class Tally:
    """Decode only: each reply's first token belongs to its prefill."""

    tokens: int = 0
    steps: int = 0
    seconds: float = 0.0

    @property
    def tok_s(self) -> float:
        return self.tokens / self.seconds if self.seconds else math.nan

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(self.tokens + other.tokens, self.steps + other.steps, self.seconds + other.seconds)


def time_reply(engine: Engine, prompt: str, seed: int, speculate: bool) -> Tally:
    stream = engine.stream(prompt, max_tokens=REPLY_TOKENS, temperature=TEMPERATURE, seed=seed, speculate=speculate)
    reply = stream.finish()
    tokens = len(reply.token_ids) - 1
    return Tally(tokens, stream.generation.steps - 1, tokens / reply.timings.decode_tok_s if tokens else 0.0)


def measure_workload(engine: Engine, kind: str, repetitions: int) -> dict[str, float | str]:
    """Each repetition has its own seed. The two ways take turns, so that a noisy machine slows both."""
    plain, drafted = ({prompt: Tally() for prompt in WORKLOAD[kind]} for _ in range(2))
    for prompt, seed in itertools.product(WORKLOAD[kind], range(repetitions)):
        plain[prompt] += time_reply(engine, prompt, seed, speculate=False)
        drafted[prompt] += time_reply(engine, prompt, seed, speculate=True)
    without, total = sum(plain.values(), Tally()), sum(drafted.values(), Tally())
    return {
        "kind": kind,
        "tokens": total.tokens,
        "tokens_per_step": total.tokens / max(total.steps, 1),
        "plain_tok_s": without.tok_s,
        "tok_s": total.tok_s,
        "gain": total.tok_s / without.tok_s,
        "worst_gain": min(drafted[prompt].tok_s / plain[prompt].tok_s for prompt in plain),
    }
