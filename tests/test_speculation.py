"""speculative = plain."""

import numpy as np
import pytest

import qwen3cli
from qwen3cli.engine.speculation.costs import StepCosts
from qwen3cli.engine.speculation.speculator import Draft, Speculator
from tests import tiny
from tests.scripted import scripted_engine

PROMPT = "Say something, say something else, and say something again. " * 2
CASES = {
    "sampled": {"temperature": 0.7},
    "greedy": {"temperature": 0},
    "full head": {"temperature": 0.8, "top_k": 0, "top_p": 0.9},
    "penalties": {"temperature": 0.5, "presence_penalty": 1.0, "repetition_penalty": 1.3},
    "token limit": {"temperature": 0.7, "max_tokens": 37},
}


class Oracle(Speculator):
    """Knows the reply, and hides it in trees of wrong guesses, so that every path through the loop is taken."""

    def __init__(self, tokens):
        super().__init__()
        self.tokens, self.random = tokens, np.random.default_rng(0)

    def draft(self, generation, most, most_in_tree):
        draft, right, position = Draft(generation.tokens[-1:]), 0, len(generation.tokens)
        for node in range(1, min(most, 9)):
            if self.random.random() < 0.4 and most_in_tree >= 9:
                draft.tokens.append(1000 + node)
                draft.parents.append(int(self.random.integers(node)))
            elif position < len(self.tokens):
                draft.tokens.append(self.tokens[position])
                draft.parents.append(right)
                right, position = node, position + 1
            else:
                break
        return draft


def steps_and_reply(engine, prompt=PROMPT, **settings):
    stream = engine.stream(prompt, **settings)
    reply = stream.finish()
    return stream.generation.steps, reply


@pytest.fixture(scope="module", params=["int8", "int4", "bfloat16", "float32"])
def short_engine(request, tiny_folder):
    return qwen3cli.load(tiny_folder, device="cpu", dtype=request.param, context=300)


@pytest.mark.parametrize("case", [*CASES, "stop string"])
def test_the_same_tokens_with_and_without(short_engine, monkeypatch, case):
    settings = {"seed": 3, "ignore_eos": True, "think": False} | CASES.get(case, {})
    plain = short_engine.generate(PROMPT, speculate=False, **settings)
    if case == "stop string":
        settings["stop"] = plain.text[40:43]
        plain = short_engine.generate(PROMPT, speculate=False, **settings)
    assert plain.finish_reason == {"token limit": "length", "stop string": "stop"}.get(case, "context")
    assert short_engine.generate(PROMPT, **settings).token_ids == plain.token_ids

    monkeypatch.setattr(short_engine.loop, "speculator", Oracle(plain.prompt_token_ids + plain.token_ids))
    steps, drafted = steps_and_reply(short_engine, **settings)
    assert (drafted.token_ids, drafted.text, drafted.finish_reason) == (
        plain.token_ids,
        plain.text,
        plain.finish_reason,
    )
    assert steps < len(plain.token_ids) / 3


@pytest.fixture
def steady_costs(monkeypatch):
    """Real timings of so small a model would make the draft's size a matter of luck."""
    monkeypatch.setattr(StepCosts, "record", lambda *_: None)
    monkeypatch.setattr(StepCosts, "knows_plain_step", True)


def test_copied_text_takes_few_steps(tiny_folder, steady_costs):
    text = "The quick brown fox jumps over a lazy dog; five wizards box quickly, and 1234567890 more."
    steps, reply = steps_and_reply(scripted_engine(tiny_folder, text), f"Repeat: {text}")
    assert reply.text == text
    assert steps < len(text) / 4


def test_drafts_shrink_when_they_miss(tiny_folder, steady_costs):
    noise = "".join(np.random.default_rng(0).choice([chr(code) for code in range(33, 127)], 2000))
    engine = scripted_engine(tiny_folder, noise)
    engine.loop.speculator.costs.curve = [0.9 + tokens / 10 for tokens in range(40)]
    stream = engine.stream("?")
    while stream.generation.generated < 1000:
        stream.step()
    engine.backend.tokens_run = 0
    assert stream.finish().text == noise
    assert engine.backend.tokens_run < 1.25 * 1000


@pytest.mark.parametrize(("knee", "toll"), [(2, 0), (5, 0), (12, 0), (8, 0.8)])
def test_the_cost_of_a_step_is_learnt_from_noisy_timings(knee, toll):
    costs, random = StepCosts(), np.random.default_rng(0)
    for step in range(128):
        tokens, pace = int(random.integers(1, 17)) if step % 4 else 1, 1.4 if step > 100 else 1
        costs.record(tokens, (max(1, tokens / knee) + toll * (tokens > 1)) * pace * random.uniform(0.95, 1.05))
    for tokens in (2, 16):
        assert costs.curve[tokens] == pytest.approx(max(1, tokens / knee) + toll, rel=0.2)


def test_the_successor_table_holds_the_models_own_predictions(engine):
    opening = engine.prompter.chat([{"role": "user", "content": ""}]).ids[-4:]
    for token in (0, 100, 260):
        best = engine.logits([*opening, token])[-1, : tiny.TOKENS].argmax().item()
        assert best in dict(engine.loop.speculator.successors.after(token))


def test_a_draft_model(tiny_folder, engine, steady_costs):
    settings = {"seed": 1, "max_tokens": 100, "ignore_eos": True, "temperature": 1.0}
    helped = qwen3cli.load(tiny_folder, device="cpu", draft=tiny_folder)
    helped.loop.speculator.model.cost = 0.05
    steps, reply = steps_and_reply(helped, **settings)
    assert reply.token_ids == engine.generate(PROMPT, speculate=False, **settings).token_ids
    assert steps < 35


def test_a_draft_model_needs_the_same_tokenizer(tiny_folder, own_folder):
    path = own_folder / "tokenizer.json"
    path.write_text(path.read_text().replace("<think>", "<ponder>"))
    with pytest.raises(qwen3cli.Qwen3Error, match="tokenizers differ"):
        qwen3cli.load(tiny_folder, draft=own_folder)


@pytest.mark.smollm
def test_on_trained_weights():
    engine = qwen3cli.load("HuggingFaceTB/SmolLM2-135M-Instruct", device="cpu")
    settings = {"seed": 2, "max_tokens": 150, "temperature": 0.7}
    prompts = ["Write the 7 times table.", "Describe a harbour."]
    plain = [engine.generate(prompt, speculate=False, **settings).token_ids for prompt in prompts]
    assert [engine.generate(prompt, **settings).token_ids for prompt in prompts] == plain
    assert [reply.token_ids for reply in engine.generate_batch(prompts, **settings)] == plain
