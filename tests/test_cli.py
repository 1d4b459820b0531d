import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from qwen3cli.cli.main import app
from tests.scripted import scripted_engine


@pytest.fixture
def invoke(tiny_folder, monkeypatch):
    engine = scripted_engine(tiny_folder, "<think>\nHm.\n</think>\n\n[red]世界\x1b[2J")
    monkeypatch.setattr("qwen3cli.engine.loading.load", lambda **_: engine)
    return lambda *arguments, **options: CliRunner().invoke(app, arguments, **options)


def test_the_answer_alone_is_on_standard_output(invoke):
    result = invoke("generate", "Hi")
    assert (result.exit_code, result.stdout, result.stderr.strip()) == (0, "[red]世界\x1b[2J\n", "Hm.")


def test_json(invoke):
    reply = json.loads(invoke("generate", "Hi", "--json", "--seed", "3", "-n", "4").stdout)
    assert list(reply) == [
        "text",
        "reasoning",
        "finish_reason",
        "seed",
        "prompt_token_ids",
        "token_ids",
        "cached_tokens",
        "timings",
    ]
    assert list(reply["timings"]) == ["load_s", "first_token_s", "prefill_tok_s", "decode_tok_s"]
    assert (reply["text"], reply["reasoning"], reply["finish_reason"], reply["seed"]) == ("", "Hm", "length", 3)


def test_chat_takes_one_turn_a_line(invoke):
    assert invoke("chat", input="one\n\ntwo\n").stdout.count("世界") == 2


def test_exit_statuses(invoke):
    assert invoke("generate", "Hi", "--top-p", "2").exit_code == 2
    assert invoke("generate", "x" * 5000).exit_code == 1


def test_help_imports_nothing_heavy():
    code = "import sys, qwen3cli.cli.main; print([*{'torch', 'numpy', 'huggingface_hub'} & set(sys.modules)])"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[]\n"
