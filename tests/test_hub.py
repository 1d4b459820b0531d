import json
import os
import subprocess
import sys

import pytest

from qwen3cli.checkpoint.catalog import SMALLEST_MODEL
from tests import tiny
from tests.stand_in_hub import REPOSITORY, StandInHub

# huggingface_hub reads its variables on import, so each fetch is a process. This much needs no torch.
FETCH = """
import sys, contextlib
from qwen3cli.checkpoint.hub import HubRepository
from qwen3cli.checkpoint.files import CHECKPOINT_FILES
from qwen3cli.errors import Qwen3Error
done = []
try:
    repository = HubRepository(sys.argv[1], sys.argv[2] or None, False, CHECKPOINT_FILES)
    repository.download_weights(lambda _, total: done.append(-total) or contextlib.nullcontext(done.append))
except Qwen3Error as error:
    sys.exit(str(error))
print(sum(done))
"""


@pytest.fixture
def hub(own_folder):
    with StandInHub(own_folder) as server:
        yield server
        server.shutdown()


@pytest.fixture
def run(hub, tmp_path):
    def run(*arguments, **variables):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment = (
            inherited | {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home"), "NO_PROXY": "127.0.0.1"} | variables
        )
        return subprocess.run(
            [sys.executable, *arguments],
            env=environment,
            capture_output=True,
            text=True,
            stdin=subprocess.DEVNULL,
            timeout=120,
        )

    return run


def test_only_needed_files_are_fetched_and_a_cached_model_makes_no_request(hub, run, engine):
    shards = tiny.shard(hub.folder)
    for name in ("pytorch_model.bin", "model.onnx", "consolidated.safetensors", "modeling.py"):
        (hub.folder / name).write_text("unwanted")
    command = (
        "-m",
        "qwen3cli",
        "generate",
        "-m",
        REPOSITORY,
        "Hi",
        "--json",
        "-n",
        "9",
        "--seed",
        "1",
        "--device",
        "cpu",
    )
    first = run(*command)
    assert "Downloading test/tiny" in first.stderr
    small = {
        "config.json",
        "generation_config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "model.safetensors.index.json",
    }
    assert hub.downloads() == small | set(shards)
    hub.requests.clear()
    second = run(*command)
    assert not hub.requests
    expected = engine.generate("Hi", max_tokens=9, seed=1).token_ids
    assert [json.loads(each.stdout)["token_ids"] for each in (first, second)] == [expected] * 2


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub, run):
    tiny.edit_json(hub.folder / "config.json", model_type="mamba")
    result = run("-m", "qwen3cli", "generate", "-m", REPOSITORY, "Hi")
    assert (result.returncode, "mamba" in result.stderr) == (1, True)
    assert "model.safetensors" not in hub.downloads()


@pytest.mark.parametrize("lost", ["model-00002-of-00003.safetensors", "generation_config.json"])
def test_an_interrupted_download_is_completed(hub, run, lost):
    tiny.shard(hub.folder)
    hub.failures[lost] = 403
    assert run("-c", FETCH, REPOSITORY, "").returncode == 1
    offline = run("-c", FETCH, REPOSITORY, "", HF_HUB_OFFLINE="1")
    assert "offline mode" in offline.stderr
    assert lost in offline.stderr or lost.endswith(".json")
    hub.failures.clear()
    hub.requests.clear()
    assert run("-c", FETCH, REPOSITORY, "").stdout == "0\n"  # the progress bar ended full
    assert lost in hub.downloads()


@pytest.mark.parametrize(
    ("name", "revision", "status", "cause"),
    [
        ("test/absent", "", None, "has no model test/absent"),
        (REPOSITORY, "v9", None, "no revision 'v9'"),
        (REPOSITORY, "", 403, "refused access"),
        (REPOSITORY, "", 429, "limiting requests"),
        (REPOSITORY, "", 500, "HTTP 500"),
    ],
)
def test_failures_name_the_cause_and_the_ways_out(hub, run, name, revision, status, cause):
    hub.failures = {"": status} if status else {}
    message = run("-c", FETCH, name, revision).stderr
    assert cause in message and SMALLEST_MODEL in message
    assert len(message.splitlines()) == 2


def test_an_unreachable_hub(hub, run):
    hub.shutdown()
    hub.server_close()
    assert f"Cannot reach {hub.url}" in run("-c", FETCH, REPOSITORY, "").stderr
