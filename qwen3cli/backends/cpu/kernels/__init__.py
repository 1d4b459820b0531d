"""The CPU kernels, compiled by `build.py`.

A kernel does the units of work from `first` up to `last`, on thread number `worker`. Its other parameters come from
the recorded call. A result never depends on which units run together.
"""
