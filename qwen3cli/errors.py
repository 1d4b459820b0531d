"""Errors whose message is meant for the user: a line or two with the cause and the way out."""


class Qwen3Error(Exception):
    """Something could not be done. The command line exits with status 1."""


class UsageError(Qwen3Error, ValueError):
    """An argument is wrong in itself. The command line exits with status 2."""


class UnsupportedModel(Qwen3Error):
    """Says what a checkpoint is or uses. Whoever knows its name adds that, and what to use instead."""
