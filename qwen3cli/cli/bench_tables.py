"""A benchmark's report, for people."""

from collections.abc import Iterable, Sequence
from typing import Any

from qwen3cli.terminal.output import harmless
from qwen3cli.terminal.tables import print_table


def _print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print()
    print_table(headings, rows, numbers=headings[1:])


def print_report(report: dict[str, Any]) -> None:
    settings, machine = report["settings"], report["machine"]
    bandwidth = machine["bandwidth_gb_s"]
    weights = " (random weights)" if settings["random_weights"] else ""
    print(harmless(f"{settings['model']}{weights}: {settings['dtype']} on {settings['backend']}, {settings['device']}"))
    print(f"{machine['processor']}, {settings['threads']} threads, reads {bandwidth:.1f} GB/s")
    print(f"load {report['load_s']:.2f} s, peak memory {report['peak_memory_gb']:.2f} GB")
    if results := report["results"]:
        _print_table(
            ("test", "depth", "tok/s", "first token", "GB/s", "of bandwidth"),
            (
                (
                    row["test"],
                    str(row["depth"]),
                    f"{row['tok_s']:.1f} ± {row['sd']:.1f}",
                    f"{row['first_token_s'] * 1e3:.0f} ms",
                )
                + ((f"{row['gb_s']:.1f}", f"{row['gb_s'] / row['bandwidth_gb_s']:.0%}") if "gb_s" in row else ())
                for row in results
            ),
        )
    if workload := report.get("workload"):
        forms = {
            "kind": "",
            "tokens": "",
            "tokens_per_step": ".2f",
            "plain_tok_s": ".1f",
            "tok_s": ".1f",
            "gain": ".2f",
            "worst_gain": ".2f",
        }
        _print_table(
            ("prompts", "tokens", "per step", "plain tok/s", "speculating", "gain", "worst prompt"),
            ([format(row[key], form) for key, form in forms.items()] for row in workload),
        )
    if quality := report.get("quality"):
        figures = (
            f"{quality['kl']:.5f}",
            f"{quality['top1_agreement']:.1%}",
            f"{quality['perplexity']:.3f}",
            f"{quality['reference_perplexity']:.3f}",
        )
        _print_table(
            ("tokens", "KL", "top-1 agreement", "perplexity", "reference"), [(str(quality["tokens"]), *figures)]
        )
