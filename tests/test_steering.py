"""Thinking budgets, schemas, and resuming a reply."""

import json

import pytest

import qwen3cli
from qwen3cli.engine.steering import OUT_OF_TIME
from qwen3cli.text.schema import check_schema
from tests import tiny
from tests.scripted import scripted_engine

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "size": {"enum": ["S", "L"]},
        "count": {"type": "integer", "minimum": 3, "maximum": 40},
    },
    "required": ["name", "size", "count"],
    "additionalProperties": False,
}
OPENS_THINKING = tiny.HYBRID_TEMPLATE.replace(
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}", "<think>\n"
)
NEVER_THINKS = OPENS_THINKING.replace("<think>\n", "")


def assert_conforms(text):
    value = json.loads(text)
    assert list(value) == ["name", "size", "count"]
    assert len(value["name"]) <= 6 and value["size"] in ("S", "L") and 3 <= value["count"] <= 40


@pytest.mark.parametrize("budget", [0, 5])
def test_a_spent_budget_ends_the_reasoning(tiny_folder, budget):
    reply = scripted_engine(tiny_folder, "<think>" + "z" * 300).generate("?", think_budget=budget, max_tokens=200)
    assert reply.reasoning == ("z" * budget + OUT_OF_TIME).lstrip("\n")
    assert set(reply.text) == {"z"}


def test_a_budget_that_is_not_spent_changes_nothing(tiny_folder):
    reply = scripted_engine(tiny_folder, "<think>12345</think>ok").generate("?", think_budget=5)
    assert (reply.reasoning, reply.text) == ("12345", "ok")


def test_answer_now(tiny_folder):
    stream = scripted_engine(tiny_folder, "<think>" + "z" * 300).stream("?", speculate=False)
    next(stream), next(stream)
    stream.answer_now()
    assert stream.finish().reasoning == "zz" + OUT_OF_TIME


@pytest.mark.parametrize("mode", [{"think": False}, {"think_budget": 20}, {"raw": True}])
def test_a_random_model_still_conforms_to_a_schema(engine, mode):
    for seed in range(8):
        reply = engine.generate("?", schema=SCHEMA, seed=seed, temperature=1.5, **mode)
        assert reply.finish_reason == "stop"
        assert_conforms(reply.text)
        assert (tiny.THINK in reply.token_ids) == ("think_budget" in mode)
        assert (
            engine.generate("?", schema=SCHEMA, seed=seed, temperature=1.5, speculate=False, **mode).token_ids
            == reply.token_ids
        )


def test_reasoning_is_free_and_cannot_end_without_an_answer(tiny_folder):
    reply = scripted_engine(tiny_folder, "<think>not JSON at all").generate("?", schema=SCHEMA)
    assert reply.reasoning == "not JSON at all"
    assert_conforms(reply.text)


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {"type": "null"}


@pytest.mark.parametrize(
    "schema",
    [{"type": "array", "uniqueItems": True}, {"type": "nonsense"}, [], nested(300), {"$ref": "http://127.0.0.1:1/a"}],
)
def test_unsupported_schemas_are_refused(schema):
    with pytest.raises(qwen3cli.UsageError, match="schema"):
        check_schema(schema)


@pytest.mark.parametrize(
    ("name", "template", "think", "sibling"),
    [
        ("Qwen3-4B-Thinking-2507", OPENS_THINKING, False, "4B-Instruct-2507"),
        ("Qwen3-4B-Instruct-2507", NEVER_THINKS, True, "4B-Thinking-2507"),
    ],
)
def test_a_mode_that_the_model_lacks_names_its_sibling(tmp_path, name, template, think, sibling):
    engine = qwen3cli.load(tiny.write_checkpoint(tmp_path / name, template=template), device="cpu", dtype="float32")
    with pytest.raises(qwen3cli.Qwen3Error, match=f"-m Qwen/Qwen3-{sibling}"):
        engine.generate("?", think=think)
    assert engine.generate("?", think=not think, max_tokens=1).token_ids


@pytest.mark.parametrize(
    ("resume", "ending", "expected"),
    [
        (("Hm", ""), "<think>\nHm", ("\nmore", "end")),
        (("Hm", "So"), "<think>\nHm\n</think>\n\nSo", ("", "\nmore</think>end")),
    ],
)
def test_resuming_a_reply(tiny_folder, resume, ending, expected):
    engine = scripted_engine(tiny_folder, "\nmore</think>end")
    reply = engine.generate("?", resume=resume)
    assert engine.prompter.tokenizer.decode(reply.prompt_token_ids).endswith("assistant\n" + ending)
    assert (reply.reasoning, reply.text) == expected
