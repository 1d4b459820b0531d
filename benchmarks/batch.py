"""64 short prompts as a batch, and one at a time without speculation. Prefill counts."""

import argparse
import itertools
import time

import qwen3cli

TASKS = (
    "Explain {} to a child.",
    "Give three facts about {}.",
    "Write a short poem about {}.",
    "Why do people care about {}?",
)
TOPICS = "rain bees chess coffee volcanoes libraries sleep bridges jazz maps salt comets trains deserts clocks whales"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()

    engine = qwen3cli.load(arguments.model, threads=arguments.threads)
    prompts = [task.format(topic) for task, topic in itertools.product(TASKS, TOPICS.split())]
    settings = {"max_tokens": 48, "temperature": 0.7, "seed": 1}
    engine.generate("Warm up.", **settings)
    started = time.perf_counter()
    batched = [reply.token_ids for reply in engine.generate_batch(prompts, **settings)]
    between = time.perf_counter()
    alone = [engine.generate(prompt, speculate=False, **settings).token_ids for prompt in prompts]
    fast, slow = sum(map(len, batched)) / (between - started), sum(map(len, alone)) / (time.perf_counter() - between)
    print(f"batch {fast:.1f} tok/s | one at a time {slow:.1f} | {fast / slow:.2f}x | same tokens: {batched == alone}")


if __name__ == "__main__":
    main()
