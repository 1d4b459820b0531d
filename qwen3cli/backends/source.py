"""What a backend is built from."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from qwen3cli.model.decoder import LanguageModel
from qwen3cli.quant.calibration import Samples
from qwen3cli.storage import fingerprint, model_entry


@dataclass(frozen=True)
class ModelSource:
    model: LanguageModel
    name: str
    version: str  # packed weights are rebuilt when this changes
    samples: Callable[[], Samples]  # called only to pack
    adapter: str | None = None

    def cache_entry(self, what: str) -> Path:
        return model_entry(self.name) / (f"{what}-lora-{fingerprint(self.adapter)}" if self.adapter else what)
