import os

import pytest
import torch

import qwen3cli
from qwen3cli import Qwen3Error
from tests import tiny

TOKENS = tiny.random_tokens(9)


def logits(folder, dtype="float32"):
    return qwen3cli.load(folder, device="cpu", dtype=dtype).logits(TOKENS)


def test_shards(own_folder, reference):
    names = tiny.shard(own_folder)
    assert torch.equal(logits(own_folder), reference.logits(TOKENS))
    os.truncate(own_folder / names[1], (own_folder / names[1]).stat().st_size - 1)
    with pytest.raises(Qwen3Error, match=f"{names[1]} is damaged or cut short"):
        logits(own_folder)
    (own_folder / names[1]).unlink()
    with pytest.raises(Qwen3Error, match=f"{names[1]} is missing"):
        logits(own_folder)


def test_a_tied_head_loads_with_or_without_its_copy(tmp_path):
    folder = tiny.write_checkpoint(tmp_path, tie_word_embeddings=True)
    without = logits(folder)
    tiny.edit_tensors(
        folder, lambda tensors: tensors.update({"lm_head.weight": tensors["model.embed_tokens.weight"].clone()})
    )
    assert torch.equal(logits(folder), without)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: tensors.pop("lm_head.weight"), "lacks lm_head.weight"),
        (lambda tensors: tensors.update({"model.norm.scale": torch.ones(1)}), "model.norm.scale"),
        (lambda tensors: tensors.update({"model.norm.weight": torch.ones(95)}), r"\[95\].*\[96\]"),
        (lambda tensors: tensors.update({"model.norm.weight": torch.ones(96, dtype=torch.int8)}), "int8"),
        (lambda tensors: tensors["model.layers.1.mlp.up_proj.weight"][3].fill_(torch.nan), "not finite"),
    ],
)
def test_faulty_tensors_are_named(own_folder, edit, message):
    tiny.edit_tensors(own_folder, edit)
    with pytest.raises(Qwen3Error, match=message):
        logits(own_folder, "int8")


@pytest.mark.parametrize(
    "name", ["../model.safetensors", "/etc/model.safetensors", "..\\model.safetensors", "model.bin"]
)
def test_an_index_cannot_point_elsewhere(own_folder, name):
    tiny.shard(own_folder)
    tiny.edit_json(own_folder / "model.safetensors.index.json", weight_map={"a": name})
    with pytest.raises(Qwen3Error, match="no safetensors file in that folder"):
        logits(own_folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(own_folder, reference, encoding):
    path = own_folder / "config.json"
    path.write_text(path.read_text().replace(", ", ",\r\n"), encoding)
    assert torch.equal(logits(own_folder), reference.logits(TOKENS))


def test_a_tokenizer_larger_than_the_embedding(tmp_path):
    with pytest.raises(Qwen3Error, match="261 tokens"):
        logits(tiny.write_checkpoint(tmp_path, vocab_size=200))


def test_a_nan_is_not_lost_in_the_cache(own_folder):
    tiny.edit_tensors(own_folder, lambda tensors: tensors["model.layers.0.self_attn.v_proj.weight"][3].fill_(torch.nan))
    with pytest.raises(Qwen3Error, match="not finite"):
        qwen3cli.load(own_folder, device="cpu", dtype="bfloat16").generate("Hi", max_tokens=2)
