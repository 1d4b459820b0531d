"""The other forms that a Qwen3 checkpoint takes: stacked experts, FP8, adapters, longer contexts, foreign formats."""

import json

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

import qwen3cli
from qwen3cli import Qwen3Error, UsageError
from qwen3cli.checkpoint.config_file import stretch_context
from qwen3cli.model.config import Qwen3Config
from tests import tiny

TOKENS = tiny.random_tokens(120)


def ours(folder, dtype="float32", **options):
    return qwen3cli.load(folder, device="cpu", dtype=dtype, **options).logits(TOKENS)


def theirs(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)


@torch.no_grad()
def assert_matches(model, folder, **options):
    expected = model(torch.tensor([TOKENS])).logits[0]
    assert tiny.relative_error(ours(folder, **options), expected) < 1e-4
    tolerance = 0.08 if "moe" in model.config.model_type else 0.04  # a swap of two tied experts affects later tokens
    for dtype in ("int8", "bfloat16"):
        assert ((ours(folder, dtype, **options) - expected).norm(dim=1) / expected.norm(dim=1)).median() < tolerance


@pytest.mark.parametrize("stacked", [False, True])
def test_experts_as_transformers_5_saves_them(tmp_path, stacked):
    model = theirs(tiny.write_checkpoint(tmp_path / "source", **tiny.EXPERTS))
    model.save_pretrained(folder := tmp_path / "saved", save_original_format=not stacked)
    tiny.write_tokenizer(folder)
    assert (b"gate_up_proj" in (folder / "model.safetensors").read_bytes()) == stacked
    assert "num_local_experts" in json.loads((folder / "config.json").read_text())
    assert_matches(model, folder)


def test_an_expert_that_calibration_never_reached(tmp_path):
    """Only token 1000, which no text gives, is routed to expert 0. Its channels differ greatly in size."""
    folder = tiny.write_checkpoint(tmp_path, **tiny.EXPERTS | {"num_hidden_layers": 1, "num_experts_per_tok": 1})

    def hide_expert(tensors):
        embedding, prefix = tensors["model.embed_tokens.weight"], "model.layers.0"
        embedding[:, 0], embedding[1000, 0] = -0.4, 0.4
        tensors[f"{prefix}.self_attn.o_proj.weight"][0] = 0
        tensors[f"{prefix}.post_attention_layernorm.weight"][0] = 1
        tensors[f"{prefix}.mlp.gate.weight"][0] = 0
        tensors[f"{prefix}.mlp.gate.weight"][0, 0] = 50
        tensors[f"{prefix}.mlp.experts.0.up_proj.weight"][::7] *= 64
        tensors[f"{prefix}.mlp.experts.0.down_proj.weight"][:, ::7] /= 64

    tiny.edit_tensors(folder, hide_expert)
    exact, packed = (
        qwen3cli.load(folder, device="cpu", dtype=dtype).logits([5, 6, 1000])[-1] for dtype in ("float32", "int8")
    )
    assert (packed - exact).norm() / exact.norm() < 0.03


@pytest.mark.parametrize("scale_type", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [{}, tiny.EXPERTS], ids=["dense", "experts"])
def test_fp8(tmp_path, scale_type, shape):
    """Against the same weights multiplied out, block by block. The blocks do not divide the matrices."""
    folder, plain = (tiny.write_checkpoint(tmp_path / name, torch.float32, **shape) for name in ("fp8", "plain"))
    products = {}
    torch.manual_seed(0)

    def quantize(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            weight = tensors[name]
            scales = (torch.rand(-(-len(weight) // 64), -(-weight.shape[1] // 128)) + 1).mul(2e-3).to(scale_type)
            spread = torch.kron(scales.float(), torch.ones(64, 128))[: len(weight), : weight.shape[1]]
            tensors[name], tensors[f"{name}_scale_inv"] = (weight / spread).to(torch.float8_e4m3fn), scales
            products[name] = tensors[name].float() * spread

    tiny.edit_tensors(folder, quantize)
    tiny.edit_tensors(plain, lambda tensors: tensors.update(products))
    tiny.edit_json(folder / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [64, 128]})
    assert_matches(theirs(plain), folder)

    tiny.edit_tensors(folder, lambda tensors: tensors.pop("model.layers.0.self_attn.q_proj.weight_scale_inv"))
    with pytest.raises(Qwen3Error, match="q_proj.weight_scale_inv"):
        ours(folder)


def write_adapter(base, folder, **options):
    torch.manual_seed(0)
    model = peft.get_peft_model(theirs(base), peft.LoraConfig(r=4, lora_alpha=6, **options)).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) * 0.1
    model.save_pretrained(folder)
    return model


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": "all-linear"},
        {
            "target_modules": ["q_proj", "up_proj"],
            "use_rslora": True,
            "rank_pattern": {"up_proj": 2},
            "alpha_pattern": {"1.self_attn.q_proj": 1},
        },
        {"target_modules": ["embed_tokens", "v_proj"]},
        {"target_modules": ["lm_head"]},
        {"target_modules": ["o_proj"], "modules_to_save": ["lm_head", "input_layernorm"]},
    ],
)
def test_lora_equals_peft(tmp_path, options):
    base = tiny.write_checkpoint(tmp_path / "base", tie_word_embeddings=True)
    assert_matches(write_adapter(base, tmp_path / "adapter", **options), base, lora=tmp_path / "adapter")


def test_the_adapter_is_part_of_the_packed_caches_key(own_folder, tmp_path):
    adapter, plain = tmp_path / "adapter", ours(own_folder, "int8")
    write_adapter(own_folder, adapter, target_modules=["v_proj"])
    adapted = ours(own_folder, "int8", lora=adapter)
    tiny.edit_json(adapter / "adapter_config.json", lora_alpha=20)
    assert min(tiny.relative_error(adapted, other) for other in (plain, ours(own_folder, "int8", lora=adapter))) > 0.05
    assert torch.equal(ours(own_folder, "int8"), plain)


def test_adapters_that_cannot_be_merged(tiny_folder, tmp_path):
    write_adapter(
        tiny.write_checkpoint(tmp_path / "wider", hidden_size=128), tmp_path / "other", target_modules=["v_proj"]
    )
    with pytest.raises(Qwen3Error, match="no place in this model.*wider"):
        ours(tiny_folder, lora=tmp_path / "other")
    write_adapter(tiny_folder, tmp_path / "dora", target_modules=["v_proj"], use_dora=True)
    with pytest.raises(Qwen3Error, match="use_dora"):
        ours(tiny_folder, lora=tmp_path / "dora")


@pytest.mark.parametrize(("context", "factor", "limit"), [(None, 4, 131072), (65536, 2, 65536)])
def test_the_yarn_flag_follows_qwens_recipe(context, factor, limit):
    config = stretch_context(Qwen3Config(), context)
    assert (config.yarn.factor, config.yarn.original_max_position_embeddings, config.max_position_embeddings) == (
        factor,
        32768,
        limit,
    )


def test_the_yarn_flag_reaches_past_the_native_length(tmp_path):
    folder = tiny.write_checkpoint(tmp_path, max_position_embeddings=64)
    with pytest.raises(UsageError, match="--yarn"):
        ours(folder, context=128)
    with pytest.raises(UsageError, match="harms shorter"):
        ours(folder, context=64, yarn=True)
    rope = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 64, "rope_theta": 5000}
    assert_matches(theirs(folder, rope_parameters=rope, max_position_embeddings=128), folder, context=128, yarn=True)


@pytest.mark.parametrize(
    ("name", "files", "config", "message"),
    [
        ("Qwen3-8B-GGUF", ["Qwen3-8B-Q4_K_M.gguf"], None, "GGUF.*\nUse Qwen/Qwen3-8B "),
        ("mine", ["pytorch_model.bin"], {}, "pickle.*\nUse a Qwen3 text model"),
        ("Qwen3-32B-AWQ", [], {"quantization_config": {"quant_method": "awq"}}, "AWQ.*\nUse Qwen/Qwen3-32B "),
        (
            "Qwen3-30B-A3B-GPTQ-Int4",
            [],
            {"quantization_config": {"quant_method": "gptq"}},
            "GPTQ.*\nUse Qwen/Qwen3-30B-A3B ",
        ),
        (
            "Qwen3-4B-4bit",
            [],
            {"quantization": {"bits": 4}, "quantization_config": {"bits": 4}},
            "MLX.*\nUse Qwen/Qwen3-4B ",
        ),
        ("next", [], {"model_type": "qwen3_next"}, "qwen3_next.*\nUse a Qwen3 text model"),
        ("vl", [], {"model_type": "qwen3_vl", "vision_config": {}}, "multimodal.*\nUse a Qwen3 text model"),
    ],
)
def test_other_checkpoints_are_told_what_they_are(tmp_path, name, files, config, message):
    (folder := tmp_path / name).mkdir()
    if config is not None:
        (folder / "config.json").write_text(json.dumps(tiny.CONFIG | config))
    for file in files:
        (folder / file).touch()
    for path in [folder, *(folder / file for file in files)]:
        with pytest.raises(Qwen3Error, match=message):
            qwen3cli.load(path)
