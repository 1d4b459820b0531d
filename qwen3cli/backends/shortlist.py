"""Finding a row's best few hundred scores without sorting it."""

import numpy as np

from qwen3cli.backends.base import Logits, TokenIds

SHORTLIST = 256
WIDEST_TOP_K = 64  # a shortlist drawn from estimates is trusted with this many of the true best
COLUMNS = 1024


def shortlist(scores: Logits) -> TokenIds:
    """The ids, in order, of the best SHORTLIST scores and a few more. NaN counts as best, so that it is noticed."""
    whole = len(scores) // COLUMNS * COLUMNS
    if not whole:
        return np.arange(len(scores))
    # SHORTLIST columns have a score at or above this, and the best scores seldom share a column.
    peaks = scores[:whole].reshape(-1, COLUMNS).max(axis=0)
    peaks.partition(COLUMNS - SHORTLIST)
    return (~(scores < peaks[COLUMNS - SHORTLIST])).nonzero()[0]
