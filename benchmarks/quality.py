"""Mean KL divergence from transformers in float32: our formats, transformers in bfloat16, and llama.cpp's rules."""

import argparse
import copy

import gguf
import torch
from transformers import AutoModelForCausalLM

import qwen3cli
from qwen3cli.engine.benchmark import quality_text
from qwen3cli.quant.fidelity import kl_divergence

WINDOW = 384
LANGUAGES = (
    "Der Zug hatte Verspätung, und so saßen wir zwei Stunden in der kleinen Bahnhofsgaststätte. Mein Bruder erzählte "
    "von seiner Arbeit im Hafen. El mercado abre a las siete de la mañana y los vendedores llegan con cajas de "
    "naranjas, pescado y flores. 今天早上下了一场大雨，路上的行人都撑着伞，孩子们却在水坑里跳来跳去。"
    "電車が遅れていたので、駅の近くの喫茶店で本を読みました。Вечером мы пошли к реке и долго смотрели на закат. "
    "Il museo resta chiuso il lunedì, ma la biblioteca è aperta tutti i giorni."
)


def _round_trip(tensor: torch.Tensor, kind: gguf.GGMLQuantizationType) -> torch.Tensor:
    return torch.from_numpy(gguf.dequantize(gguf.quantize(tensor.numpy(), kind), kind))


def llama_cpp_rule(model: torch.nn.Module, kind: gguf.GGMLQuantizationType) -> torch.nn.Module:
    """Its weight rounding, with the head and all activations in Q8_0."""
    model, q8 = copy.deepcopy(model), gguf.GGMLQuantizationType.Q8_0
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            module.weight = torch.nn.Parameter(_round_trip(module.weight.data, q8 if name == "lm_head" else kind))
            module.register_forward_pre_hook(lambda _, inputs: _round_trip(inputs[0], q8))
    return model


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    name = parser.parse_args().model

    engines = {dtype: qwen3cli.load(name, device="cpu", dtype=dtype) for dtype in ("bfloat16", "int8", "int4")}
    english, other = (engines["int8"].prompter.raw(text).ids for text in (quality_text(), LANGUAGES))
    windows = [*torch.tensor(english).split(WINDOW), torch.tensor(other)]
    exact = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    truths = [exact(window[None]).logits[0] for window in windows]

    def report(label: str, predict) -> None:
        each = [kl_divergence(truth, predict(window)) for truth, window in zip(truths, windows, strict=True)]
        parts = {"all": torch.cat(each), "prose and code": torch.cat(each[:-1]), "other languages": each[-1]}
        print(
            f"{label:22}",
            *(f"{part} ({len(values)}) {values.mean():.5f}" for part, values in parts.items()),
            sep=" | ",
            flush=True,
        )

    for dtype, engine in engines.items():
        report(f"qwen3cli {dtype}", engine.logits)
    rivals = {
        "transformers bfloat16": lambda: AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16),
        "Q8_0 rule": lambda: llama_cpp_rule(exact, gguf.GGMLQuantizationType.Q8_0),
        "Q4_0 rule": lambda: llama_cpp_rule(exact, gguf.GGMLQuantizationType.Q4_0),
    }
    for label, make in rivals.items():
        model = make()
        report(label, lambda window, model=model: model(window[None]).logits[0].float())


if __name__ == "__main__":
    main()
