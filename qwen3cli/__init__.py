"""Run Qwen3 fast, on a small and readable PyTorch model."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from qwen3cli.causal_lm import Qwen3ForCausalLM
    from qwen3cli.engine.engine import Engine
    from qwen3cli.engine.loading import load
    from qwen3cli.engine.reply import Reply
    from qwen3cli.errors import Qwen3Error, UsageError
    from qwen3cli.model.config import Qwen3Config
    from qwen3cli.text.reply import Event

__version__ = "0.1.0"
__all__ = ["Engine", "Event", "Qwen3Config", "Qwen3Error", "Qwen3ForCausalLM", "Reply", "UsageError", "load"]

_HOMES = {
    "Engine": "engine.engine",
    "Event": "text.reply",
    "Qwen3Config": "model.config",
    "Qwen3Error": "errors",
    "Qwen3ForCausalLM": "causal_lm",
    "Reply": "engine.reply",
    "UsageError": "errors",
    "load": "engine.loading",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `qwen3 --help` does not wait for torch."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
