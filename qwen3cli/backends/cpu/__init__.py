"""The CPU backend: kernels written in Python and compiled by Numba, replayed by a team of threads."""
