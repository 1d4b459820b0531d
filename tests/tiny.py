"""Small random checkpoints in awkward shapes. Default initialisation would hide wiring faults."""

import json

import torch
from safetensors.torch import load_file, save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from qwen3cli.checkpoint.config_file import config_from_json
from qwen3cli.checkpoint.weights import empty_model, fill_model

END_OF_TEXT, START, END, THINK, END_THINK = range(256, 261)
TOKENS = 261

CONFIG = {
    "model_type": "qwen3",
    "vocab_size": 1101,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 5000,
    "tie_word_embeddings": False,
    "eos_token_id": END,
}

EXPERTS = {
    "model_type": "qwen3_moe",
    "num_experts": 10,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 96,
    "norm_topk_prob": True,
}

HYBRID_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)


def random_tensors(config, dtype=torch.bfloat16, seed=0):
    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    for name, parameter in empty_model(config).named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim > 1:
            values = noise * parameter.shape[-1] ** -0.5 * (2 if "embed" in name or "lm_head" in name else 1)
        else:
            values = noise * 0.3 + ("norm" in name)
        tensors[name] = values.to(dtype)
    return tensors


def random_model(dtype=torch.bfloat16, **changes):
    config = config_from_json(CONFIG | changes)
    return fill_model(empty_model(config), random_tensors(config, dtype))


def write_tokenizer(folder, template=HYBRID_TEMPLATE):
    """One token for each byte, and Qwen's control tokens."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens([AddedToken(tag, special=False) for tag in ("<think>", "</think>")])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))


def write_checkpoint(folder, dtype=torch.bfloat16, template=HYBRID_TEMPLATE, **changes):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [END, END_OF_TEXT]}))
    save_file(random_tensors(config_from_json(CONFIG | changes), dtype), folder / "model.safetensors")
    write_tokenizer(folder, template)
    return folder


def edit_tensors(folder, edit):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors")


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def shard(folder, parts=3):
    tensors = list(load_file(folder / "model.safetensors").items())
    names = [f"model-{part + 1:05}-of-{parts:05}.safetensors" for part in range(parts)]
    for part, name in enumerate(names):
        save_file(dict(tensors[part::parts]), folder / name)
    weight_map = {name: names[i % parts] for i, (name, _) in enumerate(tensors)}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (folder / "model.safetensors").unlink()
    return names


def random_tokens(count, seed=0):
    return torch.randint(256, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def relative_error(actual, expected):
    return ((actual - expected).abs().max() / expected.abs().max()).item()
