"""Memory-mapped tensors, checked against the model that they fill."""

from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from qwen3cli.errors import Qwen3Error
from qwen3cli.model.config import Qwen3Config
from qwen3cli.model.decoder import LanguageModel

FLOAT_TYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def map_tensors(paths: list[Path]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for path in paths:
        try:
            with safe_open(path, framework="pt") as file:
                tensors |= {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
        except FileNotFoundError as error:
            raise Qwen3Error(f"{path} is missing. Only safetensors checkpoints can be loaded.") from error
        except (SafetensorError, OSError) as error:
            raise Qwen3Error(f"{path} is damaged or cut short ({error}). Download it again.") from error
    return tensors


def empty_model(config: Qwen3Config) -> LanguageModel:
    """Shapes with no memory behind them."""
    with torch.device("meta"):
        return LanguageModel(config)


def fill_model(model: LanguageModel, tensors: dict[str, Tensor]) -> LanguageModel:
    """Make the tensors the model's parameters, without copying. Every one must have its place, and every place one."""
    parameters = {name: nn.Parameter(tensor, requires_grad=False) for name, tensor in tensors.items()}
    if model.config.tie_word_embeddings and EMBEDDING in parameters:
        parameters.setdefault(HEAD, parameters[EMBEDDING])
    places = dict(model.named_parameters(remove_duplicate=False))
    if missing := [name for name in places if name not in parameters]:
        raise Qwen3Error(f"The checkpoint lacks {_some(missing)}.")
    if extra := [name for name in parameters if name not in places]:
        raise Qwen3Error(f"The checkpoint holds {_some(extra)}, for which the model has no place.")
    for name, parameter in parameters.items():
        if parameter.shape != places[name].shape:
            raise Qwen3Error(
                f"{name} has the shape {list(parameter.shape)}, but the config gives {list(places[name].shape)}."
            )
        if parameter.dtype not in FLOAT_TYPES.values():
            raise Qwen3Error(f"{name} has the type {parameter.dtype}; only {', '.join(FLOAT_TYPES)} can be loaded.")
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, parameter)
    return model


def _some(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more tensors" if len(names) > 1 else "")
