"""The constants of the packed formats, shared by the code that writes them and the kernels that read them."""

from dataclasses import dataclass

GROUP = 64  # input channels in one Hadamard rotation, and under one int4 scale
BLOCKS = 4  # in a group

# The 8 weights that a 16-bit partial sum covers (places 0-1, or 2-3, of each four in a block) never have a
# larger Euclidean norm than this. Rounding 8 numbers adds at most ROUNDING_NORM.
WEIGHT_NORM = 192
ROUNDING_NORM = 2

# The Lloyd-Max grid for a Gaussian, scaled so that even 8 extreme levels keep to WEIGHT_NORM.
INT4_LEVELS = (-51, -39, -30, -23, -17, -12, -7, -2, 2, 7, 12, 17, 23, 30, 39, 51)


@dataclass(frozen=True)
class Layout:
    """How a processor wants packed weights arranged."""

    panel: int  # rows interleaved, four input channels at a time
    offset: int  # added to each int8 weight


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
