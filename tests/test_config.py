import json

import pytest
from transformers import AutoConfig

from qwen3cli import Qwen3Error
from qwen3cli.checkpoint.catalog import KNOWN_MODELS, find_known
from qwen3cli.checkpoint.weights import empty_model
from qwen3cli.model.config import Qwen3Config
from tests.tiny import CONFIG

REFUSED = {
    "DeepSeek-R1-0528-Qwen3-8B": "yarn",
    "Qwen3-235B-A22B": "qwen3_moe",
    "Qwen3-30B-A3B": "qwen3_moe",
    "Qwen3-30B-A3B-FP8": "qwen3_moe",
    "Qwen3-30B-A3B-Thinking-2507-transformers5": "qwen3_moe",
    "Qwen3-32B-AWQ": "(?i)awq",
    "Qwen3-32B-FP8": "fp8",
    "Qwen3.5-27B": "qwen3_5",
}


def read(folder):
    return Qwen3Config.from_dict(json.loads((folder / "config.json").read_bytes()))


def shapes(model):
    return {name: parameter.shape for name, parameter in model.named_parameters()}


def test_every_real_config_is_read_as_transformers_does_or_refused(assets):
    import torch
    from transformers import AutoModelForCausalLM

    folders = sorted((assets / "configs").iterdir())
    assert len(folders) > len(REFUSED)
    for folder in folders:
        if folder.name in REFUSED:
            with pytest.raises(Qwen3Error, match=REFUSED[folder.name]):
                read(folder)
            continue
        ours, theirs = read(folder), AutoConfig.from_pretrained(folder)
        with torch.device("meta"):
            assert shapes(empty_model(ours)) == shapes(AutoModelForCausalLM.from_config(theirs)), folder.name
        assert ours.rope_theta == theirs.rope_parameters["rope_theta"]
        assert (ours.rms_norm_eps, ours.max_position_embeddings) == (
            theirs.rms_norm_eps,
            theirs.max_position_embeddings,
        )


def test_the_catalog_has_the_real_shapes(assets):
    folders = {model.short_name: assets / "configs" / model.hub_id.removeprefix("Qwen/") for model in KNOWN_MODELS}
    present = [model for model in KNOWN_MODELS if folders[model.short_name].exists()]
    assert len(present) >= 10
    for model in present:
        assert shapes(empty_model(Qwen3Config(**model.shape))) == shapes(empty_model(read(folders[model.short_name])))


@pytest.mark.parametrize("name", ["4b-instruct", "4B-Instruct", "Qwen3-4B-Instruct-2507"])
def test_short_names(name):
    assert find_known(name).hub_id == "Qwen/Qwen3-4B-Instruct-2507"


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "qwen3_next"}, "qwen3_next"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "linear"),
        ({"rope_parameters": {"rope_type": "llama3", "rope_theta": 1e4}}, "llama3"),
        ({"use_sliding_window": True, "sliding_window": 64, "max_window_layers": 1}, "sliding"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "sliding"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_size": "big"}, "hidden_size"),
        ({"num_hidden_layers": 10**6}, "num_hidden_layers"),
        ({"num_key_value_heads": 4}, "multiple"),
        ({"rms_norm_eps": -1}, "rms_norm_eps"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(changes, named):
    with pytest.raises(Qwen3Error, match=named):
        Qwen3Config.from_dict(CONFIG | changes)
