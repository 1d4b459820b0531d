"""The model as a PyTorch module."""

import itertools

import pytest
import torch
import transformers
from typer.testing import CliRunner

from qwen3cli import Qwen3Config, Qwen3Error, Qwen3ForCausalLM
from qwen3cli.cli.main import app
from tests import tiny

SMALL = {
    "vocab_size": tiny.TOKENS,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
}
IDS = torch.tensor([tiny.random_tokens(12, seed) for seed in range(3)])
MASK = torch.tensor([[1] * 12, [0] * 4 + [1] * 8, [1] * 7 + [0] * 5])


def both(folder):
    classes = (Qwen3ForCausalLM, transformers.AutoModelForCausalLM)
    return [each.from_pretrained(folder, dtype=torch.float32) for each in classes]


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("shape", [{"tie_word_embeddings": True}, tiny.EXPERTS], ids=["tied", "experts"])
def test_loss_and_gradients_on_a_padded_batch(tmp_path, shape, recompute):
    ours, theirs = both(tiny.write_checkpoint(tmp_path, **shape))
    calls = []
    ours.model.layers[0].register_forward_pre_hook(lambda *_: calls.append(1))
    if recompute:
        ours.gradient_checkpointing_enable()
    losses = [model(IDS, attention_mask=MASK, labels=IDS.masked_fill(MASK == 0, -100)).loss for model in (ours, theirs)]
    for loss in losses:
        loss.backward()
    assert losses[0].item() == pytest.approx(losses[1].item(), rel=1e-5)
    assert len(calls) == 1 + recompute
    for name, parameter in theirs.named_parameters():
        if ".experts." not in name:
            actual = ours.get_parameter(name).grad
        else:
            owner, _, stacked = name.rpartition(".")
            parts = ["down_proj"] if stacked == "down_proj" else ["gate_proj", "up_proj"]
            actual = torch.stack(
                [torch.cat([getattr(each, part).weight.grad for part in parts]) for each in ours.get_submodule(owner)]
            )
        assert tiny.relative_error(actual, parameter.grad) < 1e-4, name


@pytest.mark.parametrize("kept", [2, torch.tensor([0, 5])])
def test_embeddings_positions_and_kept_logits(tiny_folder, kept):
    inputs = {
        "inputs_embeds": torch.randn(3, 12, 96),
        "position_ids": torch.arange(12)[None] * 3,
        "logits_to_keep": kept,
    }
    ours, theirs = (model(attention_mask=torch.ones_like(MASK), **inputs).logits for model in both(tiny_folder))
    assert ours.shape == (3, 2, 1101)
    assert tiny.relative_error(ours, theirs) < 1e-4


def test_generate_on_token_ids(tiny_folder, own_folder):
    ours, theirs = both(tiny_folder)
    options = {"attention_mask": MASK[:2], "max_new_tokens": 15, "pad_token_id": 0}
    end = ours.generate(IDS[:2], **options)[0, 16].item()
    expected = theirs.generate(IDS[:2], do_sample=False, eos_token_id=end, **options)
    assert expected[0, -1] == 0
    assert torch.equal(ours.generate(IDS[:2], eos_token_id=end, **options), expected)
    tiny.edit_json(own_folder / "generation_config.json", eos_token_id=[end])
    assert torch.equal(
        Qwen3ForCausalLM.from_pretrained(own_folder, dtype="float32").generate(IDS[:2], **options), expected
    )
    first, second = ours.generate(IDS[[0, 0]], do_sample=True, seed=1)
    assert not torch.equal(first, second)


def test_a_model_trained_from_scratch_is_saved_and_runs_everywhere(tmp_path, engine, tiny_folder):
    torch.manual_seed(0)
    text = "Small models learn small songs by heart."
    ids = torch.tensor([[*engine.prompter.raw(text).ids, tiny.END]])
    model = Qwen3ForCausalLM(Qwen3Config(**SMALL, tie_word_embeddings=True, eos_token_id=tiny.END))
    assert model(ids, labels=ids).loss.item() == pytest.approx(torch.tensor(tiny.TOKENS).log().item(), rel=0.05)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    for _ in range(100):
        optimizer.zero_grad()
        model(ids, labels=ids).loss.backward()
        optimizer.step()
    model.save_pretrained(tmp_path, tokenizer=tiny_folder)
    for loaded in both(tmp_path):
        assert tiny.relative_error(loaded(ids).logits, model(ids).logits) < 1e-5
    assert CliRunner().invoke(app, ["generate", "-m", str(tmp_path), "--raw", text[:8]]).stdout == text[8:] + "\n"


SWITCHES = ("qk_norm", "attention_bias", "qkv_bias", "mlp_bias", "num_experts")


@pytest.mark.parametrize("switches", list(itertools.product(*[(False, True)] * 4, (0, 8))), ids=str)
def test_every_variant_is_read_rightly_or_refused_by_transformers(tmp_path, switches):
    config = Qwen3Config(
        **SMALL,
        moe_intermediate_size=16,
        num_experts_per_tok=2,
        mlp_only_layers=(0,),
        **dict(zip(SWITCHES, switches, strict=True)),
    )
    model = Qwen3ForCausalLM(config)
    model.load_state_dict(tiny.random_tensors(config, torch.float32))
    model.save_pretrained(tmp_path)
    expected = model(IDS).logits
    assert tiny.relative_error(Qwen3ForCausalLM.from_pretrained(tmp_path)(IDS).logits, expected) < 1e-5
    if '"qwen3cli"' not in (tmp_path / "config.json").read_text():
        assert tiny.relative_error(both(tmp_path)[1](IDS).logits, expected) < 1e-4
        return
    assert any(switches[1:4]) or (config.num_experts and not config.qk_norm)
    for loader in (transformers.AutoModelForCausalLM, transformers.Qwen3ForCausalLM):
        with pytest.raises((ValueError, KeyError), match="qwen3cli"):
            loader.from_pretrained(tmp_path)


def test_a_swapped_part_is_never_misread(tmp_path):
    model = Qwen3ForCausalLM(Qwen3Config(**SMALL))
    model.model.norm = torch.nn.LayerNorm(64, bias=False)
    model.save_pretrained(tmp_path)
    with pytest.raises(Qwen3Error, match="model.norm"):
        Qwen3ForCausalLM.from_pretrained(tmp_path)
    with pytest.raises(ValueError, match="qwen3cli"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


def test_saving_over_the_checkpoint_that_it_came_from(own_folder):
    tiny.shard(own_folder)
    for _ in range(2):
        model = Qwen3ForCausalLM.from_pretrained(own_folder)
        model.model.norm.weight.data *= 2
        model.save_pretrained(own_folder)
        assert torch.equal(Qwen3ForCausalLM.from_pretrained(own_folder)(IDS).logits, model(IDS).logits)
