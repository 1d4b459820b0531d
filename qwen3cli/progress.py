"""How slow work reports its progress without knowing who watches."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

Advance = Callable[[float], None]
# Called with a description and the total amount of work, if that is known.
Progress = Callable[[str, float | None], AbstractContextManager[Advance]]


@contextmanager
def no_progress(description: str, total: float | None) -> Iterator[Advance]:
    yield lambda amount: None
