"""A reply as it comes."""

from collections.abc import Iterator

from qwen3cli.engine.generation import Generation
from qwen3cli.engine.loop import Loop
from qwen3cli.engine.reply import Reply
from qwen3cli.text.reply import Event


class Stream(Iterator[Event]):
    """Nothing runs between calls of `next`, so a stream can be abandoned at any point."""

    def __init__(self, loop: Loop, generation: Generation, load_s: float) -> None:
        self.generation, self._load_s = generation, load_s
        self._steps = loop.run_alone(generation)
        self._delivered = 0

    def step(self) -> list[Event] | None:
        """The events of one more step, which may be none. None once the reply is over."""
        if self._delivered == len(self.generation.events) and next(self._steps, self) is self:
            return None
        events, self._delivered = self.generation.events[self._delivered :], len(self.generation.events)
        return events

    def __next__(self) -> Event:
        while self._delivered == len(self.generation.events):
            next(self._steps)
        self._delivered += 1
        return self.generation.events[self._delivered - 1]

    def answer_now(self) -> None:
        """End the reasoning at the next step. Any thread may call this."""
        if self.generation.steering:
            self.generation.steering.answer_now()

    def finish(self) -> Reply:
        """Run to the end."""
        for _ in self._steps:
            pass
        return self.reply

    def close(self) -> None:
        self._steps.close()

    @property
    def reply(self) -> Reply:
        """All of it so far."""
        return self.generation.reply(self._load_s)
