import json

import pytest
from typer.testing import CliRunner

from qwen3cli.cli.main import app
from qwen3cli.engine.benchmark import SpeedTest, time_once
from qwen3cli.engine.loop import Loop
from tests.scripted import ScriptedBackend


def bench(*arguments):
    return CliRunner().invoke(app, ["bench", "--device", "cpu", *map(str, arguments)])


@pytest.mark.parametrize("weights", [[], ["--random-weights"]])
def test_lists_and_depths_as_json(tiny_folder, weights):
    report = json.loads(
        bench("-m", tiny_folder, "-p", "8,33", "-n", "4", "-d", "0,200", "-r", "2", "--json", *weights).stdout
    )
    tests = [(row["test"], row["depth"]) for row in report["results"]]
    assert tests == [(name, depth) for depth in (0, 200) for name in ("pp8", "pp33", "tg4")]
    assert all(row["tok_s"] > 0 and row["sd"] >= 0 for row in report["results"])
    assert report["settings"]["dtype"] == "int8"
    assert report["machine"]["bandwidth_gb_s"] > 0 and report["peak_memory_gb"] > 0


def test_the_table(tiny_folder):
    output = bench("-m", tiny_folder, "-p", "0", "-n", "3", "-r", "1").stdout
    assert "tg3" in output and "±" in output and "pp" not in output.splitlines()[-1]


@pytest.mark.parametrize(("test", "tokens_run"), [(SpeedTest("pp", 40, 100), 40), (SpeedTest("tg", 9, 100), 10)])
def test_a_repeated_test_runs_all_its_tokens_again(test, tokens_run):
    loop = Loop(ScriptedBackend(5000, lambda _: 1), 200)
    time_once(loop, test)
    loop.backend.tokens_run = 0
    time_once(loop, test)
    assert loop.backend.tokens_run == tokens_run + 1  # and the last token of the depth, to leave the cache there


def test_workload(tiny_folder, monkeypatch):
    monkeypatch.setattr("qwen3cli.engine.workload.REPLY_TOKENS", 12)
    report = json.loads(bench("-m", tiny_folder, "--workload", "-r", "1", "--json").stdout)
    assert [row["kind"] for row in report["workload"]] == ["chat", "code", "maths", "editing"]
    assert all(row["tokens_per_step"] >= 1 and row["gain"] > 0 for row in report["workload"])
    assert "worst prompt" in bench("-m", tiny_folder, "--workload", "-r", "1").stdout


def test_quality_ranks_the_formats(tiny_folder, tmp_path):
    (tmp_path / "text").write_text("Some text to predict, in more than one window. " * 15)
    figures = [
        json.loads(bench("-m", tiny_folder, "--dtype", dtype, "--quality", tmp_path / "text", "--json").stdout)[
            "quality"
        ]
        for dtype in ("float32", "int8", "int4")
    ]
    assert 0 == figures[0]["kl"] < figures[1]["kl"] < figures[2]["kl"]
    assert figures[0]["top1_agreement"] == 1 > figures[2]["top1_agreement"]
    assert figures[0]["perplexity"] == figures[2]["reference_perplexity"]


@pytest.mark.parametrize("arguments", [["-p", "x"], ["-p", "0", "-n", "0"], ["-d", "-1"], ["-r", "0"], ["-p", "5000"]])
def test_wrong_usage(tiny_folder, arguments):
    assert bench("-m", tiny_folder, *arguments).exit_code == 2
