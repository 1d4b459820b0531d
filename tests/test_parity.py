"""transformers = our reference, and the packed formats close behind."""

import inspect
import textwrap
from pydoc_data.topics import topics

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import qwen3cli
from qwen3cli.quant.fidelity import kl_divergence
from tests import tiny

ODD = {"hidden_size": 52, "intermediate_size": 77, "num_attention_heads": 6, "num_key_value_heads": 3, "head_dim": 14}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 256}
VARIANTS = {
    "qwen3": ODD,
    "qwen3 tied, with biases": ODD | {"tie_word_embeddings": True, "attention_bias": True},
    "experts": ODD | tiny.EXPERTS | {"moe_intermediate_size": 28},
    "experts in every other layer, not renormalised": ODD
    | tiny.EXPERTS
    | {"decoder_sparse_step": 2, "norm_topk_prob": False},
    "yarn": ODD | {"rope_scaling": YARN},
    "yarn with every option": ODD
    | {
        "rope_scaling": YARN | {"beta_fast": 8, "beta_slow": 2, "truncate": False, "mscale": 1.5, "mscale_all_dim": 0.5}
    },
    "qwen2": {"model_type": "qwen2", "hidden_size": 60, "head_dim": None, "num_key_value_heads": 1},
    "llama with biases": ODD | {"model_type": "llama", "hidden_size": 54, "attention_bias": True, "mlp_bias": True},
}
SMOLLM = "HuggingFaceTB/SmolLM2-{}-Instruct"


@torch.no_grad()
def assert_matches_transformers(name, prompt, new_tokens):
    engine = qwen3cli.load(name, device="cpu", dtype="float32")
    theirs = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    reply = engine.generate(prompt, temperature=0, max_tokens=new_tokens, ignore_eos=True)
    ids = reply.prompt_token_ids + reply.token_ids
    expected = theirs(torch.tensor([ids])).logits[0]
    assert tiny.relative_error(engine.logits(ids), expected) < 1e-4
    greedy = expected[len(reply.prompt_token_ids) - 1 : -1, : engine.prompter.tokenizer.size].argmax(-1)
    assert reply.token_ids == greedy.tolist()
    return reply


@pytest.mark.parametrize("variant", VARIANTS)
def test_random_checkpoints(tmp_path, variant):
    folder = tiny.write_checkpoint(tmp_path, torch.float32, **VARIANTS[variant])
    if VARIANTS[variant]["head_dim"] is None:
        (folder / "config.json").write_text((folder / "config.json").read_text().replace('"head_dim": null, ', ""))
    assert_matches_transformers(folder, "A prompt that is longer than one step. " * 15, 20)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_reference_in_16_bits(tiny_folder, reference, dtype):
    engine, tokens = qwen3cli.load(tiny_folder, device="cpu", backend="reference", dtype=dtype), tiny.random_tokens(150)
    assert engine.backend.dtype == dtype
    assert 0 < tiny.relative_error(engine.logits(tokens), reference.logits(tokens)) < 0.05


@pytest.mark.parametrize("compensated", ["k_proj", "q_norm", None])
@torch.no_grad()
def test_int8_holds_up_with_a_k_norm_weight_of_44(tiny_folder, own_folder, compensated):
    """One channel of every key becomes an outlier. Unless something makes up for it, attention also turns so sharp
    that every precision suffers, so then the yardstick is bfloat16."""

    def amplify(tensors):
        for prefix in ("model.layers.0.self_attn", "model.layers.1.self_attn"):
            tensors[f"{prefix}.k_norm.weight"][5] = 44
            if compensated:
                tensors[f"{prefix}.{compensated}.weight"][5::16] /= 32

    def divergence(folder, logits):
        return kl_divergence(qwen3cli.load(folder, device="cpu", dtype="float32").logits(tokens), logits).mean()

    tiny.edit_tensors(own_folder, amplify)
    tokens = tiny.random_tokens(400)
    ours, usual = (
        divergence(each, qwen3cli.load(each, device="cpu", dtype="int8").logits(tokens))
        for each in (own_folder, tiny_folder)
    )
    bf16 = AutoModelForCausalLM.from_pretrained(own_folder, dtype=torch.bfloat16)(torch.tensor([tokens])).logits[0]
    assert ours < (1.25 * usual if compensated else 2 * divergence(own_folder, bf16.float()))


@pytest.mark.smollm
def test_smollm2():
    question = [{"role": "user", "content": "What is the capital of France?"}]
    reply = assert_matches_transformers(SMOLLM.format("135M"), question, 16)
    assert "Paris" in reply.text
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM.format("135M"))
    assert reply.prompt_token_ids == tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]


@pytest.mark.smollm
@pytest.mark.parametrize("size", ["135M", "360M"])
@torch.no_grad()
def test_int8_is_about_as_faithful_as_transformers_in_bfloat16(size):
    name = SMOLLM.format(size)
    engine = qwen3cli.load(name, device="cpu")
    assert engine.backend.dtype == "int8"
    texts = (topics["execmodel"], inspect.getsource(textwrap))
    ids = torch.tensor([engine.prompter.raw(text).ids[:256] for text in texts])
    truth, bf16 = (
        AutoModelForCausalLM.from_pretrained(name, dtype=dtype)(ids).logits.float()
        for dtype in (torch.float32, torch.bfloat16)
    )
    ours = kl_divergence(truth, torch.stack([engine.logits(row) for row in ids])).mean()
    assert ours < 1.5 * kl_divergence(truth, bf16).mean()


@pytest.mark.qwen3_download
def test_qwen3_itself():
    reply = assert_matches_transformers("Qwen/Qwen3-0.6B", "What is the capital of France? /no_think", 24)
    assert "Paris" in reply.text
    engine = qwen3cli.load("Qwen/Qwen3-0.6B", device="cpu")
    assert engine.backend.dtype == "int8", engine.backend.self_check
    assert "Paris" in engine.generate("What is the capital of France?", think=False, temperature=0).text
