"""A model's shape, and how to read it from `config.json`."""

import math
from dataclasses import dataclass, fields
from typing import Any

from qwen3cli.errors import Qwen3Error

MODEL_TYPES = ("qwen3", "qwen2", "llama")
LARGEST_SIZE = 1 << 24
MOST_LAYERS = 1024


@dataclass(frozen=True, kw_only=True)
class Qwen3Config:
    """Names follow transformers. The defaults are Qwen3-0.6B's, but for the tied head."""

    vocab_size: int = 151936
    hidden_size: int = 1024
    intermediate_size: int = 3072
    num_hidden_layers: int = 28
    num_attention_heads: int = 16
    num_key_value_heads: int = 8
    head_dim: int = 128  # not always hidden_size / num_attention_heads
    max_position_embeddings: int = 40960
    rms_norm_eps: float = 1e-6
    rope_theta: float = 1e6
    tie_word_embeddings: bool = False
    qk_norm: bool = True
    attention_bias: bool = False  # on Q, K, V and the output
    qkv_bias: bool = False  # on Q, K and V alone, as in Qwen2
    mlp_bias: bool = False

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type is int and not (type(value) is int and 0 < value <= LARGEST_SIZE):
                raise Qwen3Error(
                    f"The config's {field.name} must be a whole number from 1 to {LARGEST_SIZE}, not {value!r}."
                )
            if field.type is float and not (type(value) in (int, float) and 0 < value < math.inf):
                raise Qwen3Error(f"The config's {field.name} must be a positive number, not {value!r}.")
            if field.type is bool and not isinstance(value, bool):
                raise Qwen3Error(f"The config's {field.name} must be true or false, not {value!r}.")
        if self.num_hidden_layers > MOST_LAYERS:
            raise Qwen3Error(f"The config's num_hidden_layers is {self.num_hidden_layers}; the limit is {MOST_LAYERS}.")
        if self.num_attention_heads % self.num_key_value_heads:
            raise Qwen3Error("The config's num_attention_heads must be a multiple of num_key_value_heads.")
        if self.head_dim % 2:
            raise Qwen3Error("The config's head_dim must be even, because RoPE turns pairs of channels.")

    @property
    def cache_values_per_token(self) -> int:
        return 2 * self.num_hidden_layers * self.num_key_value_heads * self.head_dim

    @classmethod
    def from_dict(cls, source: dict[str, Any]) -> "Qwen3Config":
        """Read any spelling that transformers has written, and refuse by name what is not implemented."""
        _refuse_unimplemented(source)
        model_type = source["model_type"]
        values = {field.name: source[field.name] for field in fields(cls) if source.get(field.name) is not None}
        for name in ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"):
            if not isinstance(values.get(name), int) or values[name] <= 0:
                raise Qwen3Error(f"The config's {name} must be a positive whole number, not {values.get(name)!r}.")
        values.setdefault("num_key_value_heads", values["num_attention_heads"])
        if model_type != "qwen3":
            values.setdefault("head_dim", values["hidden_size"] // values["num_attention_heads"])
        values.update(
            rope_theta=_rope(source).get("rope_theta", source.get("rope_theta", 10000.0)),
            qk_norm=model_type == "qwen3",
            qkv_bias=model_type == "qwen2",
            attention_bias=model_type != "qwen2" and values.get("attention_bias", False),
            mlp_bias=model_type == "llama" and values.get("mlp_bias", False),
        )
        return cls(**values)


def _rope(source: dict[str, Any]) -> dict[str, Any]:
    rope = source.get("rope_scaling") or source.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        raise Qwen3Error(f"The config's RoPE settings must be an object, not {rope!r}.")
    return rope


def _refuse_unimplemented(source: dict[str, Any]) -> None:
    def refuse(what: str) -> None:
        raise Qwen3Error(f"This checkpoint uses {what}, which is not supported. Use one such as Qwen/Qwen3-0.6B.")

    if source.get("model_type") not in MODEL_TYPES:
        refuse(f"the model type {source.get('model_type')!r}")
    if quantization := source.get("quantization_config"):
        refuse(f"{quantization.get('quant_method')} quantisation")
    rope = _rope(source)
    if (rope_type := rope.get("rope_type", rope.get("type", "default"))) != "default":
        refuse(f"the RoPE type {rope_type!r}")
    if rope.get("partial_rotary_factor", source.get("partial_rotary_factor")) not in (None, 1):
        refuse("RoPE on part of each head (partial_rotary_factor)")
    if (activation := source.get("hidden_act", "silu")) not in ("silu", "swish"):
        refuse(f"the activation {activation!r}")
    if _has_sliding_window(source):
        refuse("sliding-window attention")


def _has_sliding_window(source: dict[str, Any]) -> bool:
    if layer_types := source.get("layer_types"):
        return any(kind != "full_attention" for kind in layer_types)
    return bool(
        source.get("use_sliding_window")
        and source.get("sliding_window", 4096)
        and source.get("max_window_layers", 28) < source.get("num_hidden_layers", 0)
    )
