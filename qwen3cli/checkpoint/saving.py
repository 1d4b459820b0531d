"""Writing a checkpoint that transformers and this package both read."""

import json
import os
import shutil
import tempfile
from pathlib import Path

from safetensors.torch import save_file

from qwen3cli.checkpoint import files
from qwen3cli.checkpoint.config_file import config_to_json
from qwen3cli.checkpoint.weights import empty_model, type_name
from qwen3cli.model.decoder import LanguageModel


def save_checkpoint(model: LanguageModel, folder: Path, companions: list[Path]) -> None:
    """`companions` are copied beside the weights. No file is replaced until all are written, so a model can be saved
    over the checkpoint that it is mapped from."""
    tensors = {name: parameter.detach().cpu().contiguous() for name, parameter in model.named_parameters()}
    tensors |= {name: buffer.cpu().contiguous() for name, buffer in model.named_buffers()}
    config = config_to_json(model.config, type_name(model.lm_head.weight), _replaced_modules(model))
    config["tie_word_embeddings"] = model.lm_head.weight is model.model.embed_tokens.weight
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as name:
        staging = Path(name)
        (staging / files.CONFIG).write_text(json.dumps(config, indent=2) + "\n")
        save_file(tensors, staging / files.WEIGHTS, metadata={"format": "pt"})
        shutil.copymode(staging / files.CONFIG, staging / files.WEIGHTS)  # safetensors makes its files private
        for companion in companions:
            shutil.copyfile(companion, staging / companion.name)
        for path in sorted(staging.iterdir(), key=lambda path: path.name != files.WEIGHTS):
            os.replace(path, folder / path.name)


def _replaced_modules(model: LanguageModel) -> list[str]:
    """The parts that are not what the config describes."""

    def describe(root: LanguageModel) -> dict[str, object]:
        return {
            name: (type(module), {key: each.shape for key, each in module.named_parameters(recurse=False)})
            for name, module in root.named_modules(remove_duplicate=False)
            if name
        }

    actual, described = describe(model), describe(empty_model(model.config))
    shared = {name for name, _ in model.named_parameters(remove_duplicate=False)} - {
        name for name, _ in model.named_parameters()
    }
    return sorted(
        {name for name in actual | described if actual.get(name) != described.get(name)} | shared - {"lm_head.weight"}
    )
