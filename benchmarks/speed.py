"""Prefill and decode beside llama.cpp, OpenVINO GenAI and transformers, on the same random weights.

The contestants take turns, and each ratio is the median over rounds, because shared machines change pace.
"""

import argparse
import re
import statistics
import time
from dataclasses import replace
from functools import partial

import torch

from benchmarks import peers
from benchmarks.gguf_export import gguf_file
from qwen3cli.checkpoint.random_weights import find_shape, random_model
from qwen3cli.engine.benchmark import SpeedTest, time_once
from qwen3cli.engine.loading import load_random_weights
from qwen3cli.storage import fingerprint

GGUF_KINDS = {"int8": "Q8_0", "int4": "Q4_0", "bfloat16": "BF16"}
SETTLE_S = 0.2  # lets the last contestant's threads go to sleep


def speed_test(text: str) -> SpeedTest:
    if not (parts := re.fullmatch(r"(pp|tg)(\d+)(?:@(\d+))?", text)):
        raise ValueError(text)
    return SpeedTest(parts[1], int(parts[2]), int(parts[3] or 0))


def contestants(arguments: argparse.Namespace, dtype: str) -> dict[str, peers.Timer]:
    threads, context = arguments.threads, max(test.context for test in arguments.tests)
    config = find_shape(arguments.model, None, False)
    config = replace(config, num_hidden_layers=arguments.layers or config.num_hidden_layers)
    loop = load_random_weights(config, device="cpu", dtype=dtype, threads=threads, context=context)
    model = random_model(config)
    path = gguf_file(model, f"random-{fingerprint(model.config)}", GGUF_KINDS[dtype])
    # torch's bfloat16 products are many times slower than float32 on a processor without instructions for them.
    float_type = torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
    makers = {
        "llama.cpp": partial(peers.llama_cpp, path, context, threads),
        "openvino": partial(peers.openvino, path, threads),
        "transformers": partial(peers.transformers, model, float_type),
    }
    return {"qwen3cli": lambda test: time_once(loop, test)[0]} | {name: makers[name]() for name in arguments.peers}


def main() -> None:
    names = ["llama.cpp", "openvino", "transformers"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="0.6b")
    parser.add_argument("--layers", type=int, help="fewer than the model has")
    parser.add_argument("--dtypes", nargs="+", choices=GGUF_KINDS, default=["int8"])
    parser.add_argument(
        "--tests",
        nargs="+",
        type=speed_test,
        default=[SpeedTest("pp", 512), SpeedTest("tg", 128)],
        help="such as pp512 tg128@4096",
    )
    parser.add_argument("--peers", nargs="+", choices=names, default=names)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    for dtype in arguments.dtypes:
        timers = contestants(arguments, dtype)
        for timer in timers.values():
            timer(SpeedTest("pp", 8)), timer(SpeedTest("tg", 8))
        for test in arguments.tests:
            speeds: dict[str, list[float]] = {name: [] for name in timers}
            for _ in range(arguments.rounds):
                for name, timer in timers.items():
                    time.sleep(SETTLE_S)
                    speeds[name].append(timer(test))
            ours = speeds.pop("qwen3cli")
            cells = [f"{dtype} {test.name}@{test.depth}", f"qwen3cli {statistics.median(ours):.1f} tok/s"]
            for name, theirs in speeds.items():
                ratios = sorted(a / b for a, b in zip(ours, theirs, strict=True))
                spread = f"{statistics.median(ratios):.2f}x, {ratios[0]:.2f} to {ratios[-1]:.2f}"
                cells.append(f"{name} {statistics.median(theirs):.1f} ({spread})")
            print(" | ".join(cells), flush=True)


if __name__ == "__main__":
    main()
