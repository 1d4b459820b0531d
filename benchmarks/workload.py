"""The prompts of `qwen3 bench --workload` beside llama.cpp Q8_0, with and without its prompt lookup. Decode only."""

import argparse
import itertools
import statistics
import time
from collections import defaultdict
from pathlib import Path

from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

import qwen3cli
from benchmarks.gguf_export import gguf_file
from benchmarks.peers import open_llama
from qwen3cli.checkpoint.checkpoint import Checkpoint
from qwen3cli.engine.settings import Settings
from qwen3cli.engine.workload import REPLY_TOKENS, TEMPERATURE, WORKLOAD, Tally, time_reply

LOOKUP_LENGTHS = (0, 2, 8)


def time_llama(llama, prompt: list[int], end_tokens: frozenset[int], seed: int) -> Tally:
    llama.reset()
    llama.set_seed(seed)
    times = []
    for token in llama.generate(prompt, temp=TEMPERATURE, top_k=50, top_p=1.0, min_p=0.0):
        times.append(time.perf_counter())
        if token in end_tokens or len(times) == REPLY_TOKENS:
            break
    return Tally(len(times) - 1, 0, times[-1] - times[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=1)
    arguments = parser.parse_args()

    engine, checkpoint = (
        qwen3cli.load(arguments.model, device="cpu", threads=arguments.threads),
        Checkpoint(arguments.model),
    )
    path = gguf_file(checkpoint.load_model(), f"{Path(checkpoint.name).name}-{checkpoint.version()}", "Q8_0")
    llamas = {
        f"llama.cpp, lookup {length}": open_llama(
            path,
            1024,
            arguments.threads,
            draft_model=LlamaPromptLookupDecoding(num_pred_tokens=length) if length else None,
        )
        for length in LOOKUP_LENGTHS
    }
    ratios = defaultdict(list)
    for kind, prompts in WORKLOAD.items():
        ours, theirs = Tally(), defaultdict(Tally)
        for prompt, seed in itertools.product(prompts, range(arguments.rounds)):
            ours += time_reply(engine, prompt, seed, speculate=True)
            for name, llama in llamas.items():
                theirs[name] += time_llama(
                    llama, engine.encode(prompt, Settings()).ids, engine.prompter.end_tokens, seed
                )
        print(
            f"{kind}: qwen3cli {ours.tok_s:.1f} tok/s",
            *(f"{name}: {each.tok_s:.1f}" for name, each in theirs.items()),
            sep=" | ",
            flush=True,
        )
        for name, each in theirs.items():
            ratios[name].append(ours.tok_s / each.tok_s)
    for name, each in ratios.items():
        print(f"Geometric mean over {name}: {statistics.geometric_mean(each):.2f}x")


if __name__ == "__main__":
    main()
