"""The model as a plain PyTorch module, with the habits of transformers."""

import os
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qwen3cli.backends.reference import ReferenceBackend
from qwen3cli.checkpoint import files
from qwen3cli.checkpoint.checkpoint import Checkpoint
from qwen3cli.checkpoint.deferred import materialize
from qwen3cli.checkpoint.saving import save_checkpoint
from qwen3cli.checkpoint.weights import FLOAT_TYPES
from qwen3cli.engine.batching import run_in_order
from qwen3cli.engine.generation import Generation
from qwen3cli.engine.loop import Loop
from qwen3cli.engine.sampler import Sampler
from qwen3cli.engine.settings import Sampling, Settings
from qwen3cli.errors import Qwen3Error, UsageError
from qwen3cli.model.config import Qwen3Config
from qwen3cli.model.decoder import LanguageModel
from qwen3cli.model.operations import Operations
from qwen3cli.model.rope import rope_table

IGNORED_LABEL = -100


class CausalLMOutput(NamedTuple):
    loss: Tensor | None
    logits: Tensor


class Qwen3ForCausalLM(LanguageModel):
    def __init__(self, config: Qwen3Config) -> None:
        """Freshly initialised."""
        super().__init__(config)
        self._source: Path | None = None
        self._end_tokens = files.token_set(config.eos_token_id)
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Embedding) and not module.weight.is_meta:
                nn.init.normal_(module.weight, std=config.initializer_range)
                if isinstance(module, nn.Linear) and module.bias is not None:
                    nn.init.zeros_(module.bias)

    @classmethod
    def from_pretrained(
        cls,
        model: str | os.PathLike[str],
        *,
        dtype: torch.dtype | str = "auto",
        device: str | torch.device = "cpu",
        revision: str | None = None,
        offline: bool = False,
        lora: str | os.PathLike[str] | None = None,
    ) -> Self:
        """From a Hub id, a folder or a short name. The `dtype` auto is the checkpoint's own."""
        if isinstance(dtype, str) and dtype not in ("auto", *FLOAT_TYPES):
            raise UsageError(f"dtype must be a torch type, or one of auto, {', '.join(FLOAT_TYPES)}.")
        checkpoint = Checkpoint(model, revision, offline, lora)
        with torch.device("meta"):
            self = cls(checkpoint.config)
        checkpoint.fill(self)
        embedding = self.model.embed_tokens.weight
        if self.config.tie_word_embeddings and torch.equal(self.lm_head.weight, embedding):
            self.lm_head.weight = embedding  # some checkpoints store the tied head again
        materialize(
            self, str(device), FLOAT_TYPES.get(dtype, self.model.norm.weight.dtype) if isinstance(dtype, str) else dtype
        )
        self._source, self._end_tokens = checkpoint.folder, checkpoint.end_tokens
        return self.requires_grad_().eval()

    def save_pretrained(
        self, folder: str | os.PathLike[str], *, tokenizer: str | os.PathLike[str] | None = None
    ) -> None:
        """The tokenizer, template and generation config come from the folder `tokenizer`, or from the source."""
        source = Path(tokenizer) if tokenizer else self._source
        if tokenizer and not Path(tokenizer, files.TOKENIZER).exists():
            raise UsageError(f"{tokenizer} is no folder with a {files.TOKENIZER}.")
        companions = [source / name for name in files.TEXT_FILES if (source / name).exists()] if source else []
        save_checkpoint(self, Path(folder), companions)

    def gradient_checkpointing_enable(self) -> None:
        self.model.recomputes_blocks = True

    def gradient_checkpointing_disable(self) -> None:
        self.model.recomputes_blocks = False

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        logits_to_keep: int | Tensor = 0,
    ) -> CausalLMOutput:
        """All are [batch, tokens]. The loss is the mean for predicting each label from the position before it."""
        if (input_ids is None) == (inputs_embeds is None):
            raise UsageError("Pass either input_ids or inputs_embeds.")
        x = self.model.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        places, mask = torch.arange(x.shape[1], device=x.device), None
        if attention_mask is not None:
            if attention_mask.shape != x.shape[:2]:
                raise UsageError(
                    f"attention_mask must have the shape {list(x.shape[:2])}, not {list(attention_mask.shape)}."
                )
            mask = (places <= places[:, None]) & attention_mask.bool()[:, None, None, :]
        rope = rope_table(self.config, places[None] if position_ids is None else position_ids)
        hidden = self.model(x, Operations(self.config, rope, mask))

        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        logits = self.lm_head(hidden[:, kept])
        if labels is None:
            return CausalLMOutput(None, logits)
        targets = F.pad(labels, (0, 1), value=IGNORED_LABEL)[:, 1:][:, kept]
        return CausalLMOutput(
            F.cross_entropy(logits.float().flatten(0, 1), targets.flatten(), ignore_index=IGNORED_LABEL), logits
        )

    def generate(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        *,
        max_new_tokens: int = 20,
        do_sample: bool = False,
        eos_token_id: int | list[int] | None = None,
        pad_token_id: int | None = None,
        **sampling: Any,
    ) -> Tensor:
        """[batch, tokens] -> each row followed by its reply, padded on the right. `sampling` is as for an engine."""
        if unknown := set(sampling) - {"seed", "speculate", *vars(Sampling())}:
            raise UsageError(f"generate works on token ids and takes no {min(unknown)}. An engine works on text.")
        settings = Settings(max_tokens=max_new_tokens, **sampling)
        ends = self._end_tokens if eos_token_id is None else files.token_set(eos_token_id)
        loop = Loop(ReferenceBackend(self), input_ids.shape[1] + max_new_tokens)
        seed = int(torch.randint(2**32, ())) if settings.seed is None else settings.seed

        def start(row: int) -> Generation:
            prompt = input_ids[row] if attention_mask is None else input_ids[row][attention_mask[row].bool()]
            if not len(prompt):
                raise UsageError(f"Row {row} has no tokens.")
            defaults = Sampling(temperature=float(do_sample))
            sampler = Sampler(settings.sampling(defaults), seed + row, prompt.tolist(), self.config.vocab_size)
            return Generation(prompt.tolist(), settings, sampler, ends, loop.context)

        generations = [start(row) for row in range(len(input_ids))]
        for result in run_in_order(loop, iter(generations)):
            if isinstance(result, Qwen3Error):
                raise result
        replies = [input_ids.new_tensor(each.tokens[each.prompt_length :]) for each in generations]
        padding = min(ends, default=0) if pad_token_id is None else pad_token_id
        return torch.cat(
            [input_ids, nn.utils.rnn.pad_sequence(replies, batch_first=True, padding_value=padding)], dim=1
        )
