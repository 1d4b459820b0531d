"""Write a checkpoint as the GGUF files that the peers read."""

import ctypes
import json
import re
from collections import defaultdict
from pathlib import Path

import gguf
import llama_cpp
import torch

from qwen3cli.checkpoint.catalog import SMALLEST_MODEL
from qwen3cli.checkpoint.checkpoint import Checkpoint
from qwen3cli.model.decoder import LanguageModel
from qwen3cli.storage import cache_root

FILE_TYPES = {"Q8_0": llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0, "Q4_0": llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0}


def gguf_file(model: LanguageModel, name: str, kind: str) -> Path:
    """BF16, or llama.cpp's own quantisation of it. `name` must change when the weights do."""
    path = cache_root() / "peers" / f"{name}-{kind}.gguf"
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.exists():
        return path
    partial = path.with_suffix(".partial")
    if kind == "BF16":
        _write_bf16(model, partial)
    else:
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = FILE_TYPES[kind]
        source = gguf_file(model, name, "BF16")
        if llama_cpp.llama_model_quantize(bytes(source), bytes(partial), ctypes.byref(settings)):
            raise RuntimeError(f"llama.cpp could not quantise {source}")
    return partial.rename(path)


def _write_bf16(model: LanguageModel, path: Path) -> None:
    config = model.config
    architecture = gguf.MODEL_ARCH.QWEN3 if config.qk_norm else gguf.MODEL_ARCH.LLAMA
    if config.num_experts:
        architecture = gguf.MODEL_ARCH.QWEN3MOE
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_BF16)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_freq_base(config.rope_theta)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    if config.num_experts:
        writer.add_expert_count(config.num_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)
    _add_vocabulary(writer, config.vocab_size)

    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for name, tensor in _stacked_experts(model).items():
        target = names.get_name(name, try_suffixes=(".weight",))
        if architecture == gguf.MODEL_ARCH.LLAMA and name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp's Llama turns neighbouring channels together, not the two halves of a head.
            tensor = tensor.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        if tensor.ndim == 1 or name.endswith("mlp.gate.weight"):
            writer.add_tensor(target, tensor.float().numpy())
        else:
            writer.add_tensor(target, tensor.view(torch.uint8).numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _stacked_experts(model: LanguageModel) -> dict[str, torch.Tensor]:
    groups = defaultdict(list)
    for name, parameter in model.named_parameters():
        groups[re.sub(r"experts\.\d+", "experts", name)].append(parameter.data)
    return {name: torch.stack(group) if "experts" in name else group[0] for name, group in groups.items()}


def _add_vocabulary(writer: gguf.GGUFWriter, size: int) -> None:
    """SmolLM2's, padded to the size. The peers are given token ids, so only the end token matters."""
    checkpoint = Checkpoint(SMALLEST_MODEL)
    tokenizer = json.loads((checkpoint.folder / "tokenizer.json").read_bytes())
    controls = {token["id"]: token["content"] for token in tokenizer["added_tokens"]}
    spellings = {i: text for text, i in tokenizer["model"]["vocab"].items()} | controls
    ids = range(size)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([spellings.get(i, f"[PAD{i}]") for i in ids])
    writer.add_token_types([gguf.TokenType.CONTROL if i in controls else gguf.TokenType.NORMAL for i in ids])
    writer.add_token_merges(
        [pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]]
    )
    for add in (writer.add_bos_token_id, writer.add_eos_token_id, writer.add_pad_token_id):
        add(max(checkpoint.end_tokens))
