"""The published Qwen3 models: their short names and their shapes."""

import os
from dataclasses import dataclass
from typing import Any

DEFAULT_MODEL = "Qwen/Qwen3-0.6B"
SMALLEST_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class KnownModel:
    short_name: str
    hub_id: str
    shape: dict[str, Any]  # keywords of Qwen3Config


def _shape(layers: int, hidden: int, heads: int, inner: int, *, tied: bool = False) -> dict[str, Any]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "intermediate_size": inner,
        "tie_word_embeddings": tied,
    }


_EXPERTS = {"num_key_value_heads": 4, "num_experts": 128}
_SHAPES = {
    "0.6B": _shape(28, 1024, 16, 3072, tied=True),
    "1.7B": _shape(28, 2048, 16, 6144, tied=True),
    "4B": _shape(36, 2560, 32, 9728, tied=True),
    "8B": _shape(36, 4096, 32, 12288),
    "14B": _shape(40, 5120, 40, 17408),
    "32B": _shape(64, 5120, 64, 25600),
    "30B-A3B": _shape(48, 2048, 32, 6144) | _EXPERTS | {"moe_intermediate_size": 768},
    "235B-A22B": _shape(94, 4096, 64, 12288) | _EXPERTS | {"moe_intermediate_size": 1536},
}
_VARIANTS = {
    "": list(_SHAPES),
    "-Instruct-2507": ["4B", "30B-A3B", "235B-A22B"],
    "-Thinking-2507": ["4B", "30B-A3B", "235B-A22B"],
    "-Base": ["0.6B", "1.7B", "4B", "8B", "14B", "30B-A3B"],
}

KNOWN_MODELS = [
    KnownModel(f"{size}{variant}".lower().removesuffix("-2507"), f"Qwen/Qwen3-{size}{variant}", _SHAPES[size])
    for variant, sizes in _VARIANTS.items()
    for size in sizes
]


def find_known(name: str) -> KnownModel | None:
    """By short name or Hub id, in any letter case."""
    wanted = name.lower().removeprefix("qwen/qwen3-").removeprefix("qwen3-")
    return next(
        (
            model
            for model in KNOWN_MODELS
            if model.short_name == wanted or model.hub_id.lower() == f"qwen/qwen3-{wanted}"
        ),
        None,
    )


def chosen_name(model: str | os.PathLike[str] | None) -> str:
    return os.fspath(model or os.environ.get("QWEN3_MODEL") or DEFAULT_MODEL)
