"""A checkpoint, wherever it comes from."""

import os
from pathlib import Path
from typing import Any

from qwen3cli.checkpoint import files
from qwen3cli.checkpoint.catalog import chosen_name, find_known
from qwen3cli.checkpoint.weights import empty_model, fill_model, map_tensors
from qwen3cli.errors import Qwen3Error
from qwen3cli.model.config import Qwen3Config
from qwen3cli.model.decoder import LanguageModel
from qwen3cli.progress import Progress, no_progress
from qwen3cli.storage import fingerprint


class Checkpoint:
    """Opening one reads its config. The weights are fetched when `load_model` needs them."""

    def __init__(
        self, model: str | os.PathLike[str] | None, revision: str | None = None, offline: bool = False
    ) -> None:
        name = chosen_name(model)
        path, known = Path(os.path.expanduser(name)), find_known(name)
        self._repository = None
        if os.path.isdir(path) and (not known or (path / files.CONFIG).exists()):
            self.folder = path.resolve()
            self.name = str(self.folder)
        elif os.path.exists(path) and not known:
            raise Qwen3Error(
                f"{name} is a file. Pass the folder that holds {files.CONFIG} and the safetensors weights."
            )
        else:
            from qwen3cli.checkpoint.hub import HubRepository  # slow to import, and a folder does without

            self._repository = HubRepository(known.hub_id if known else name, revision, offline)
            self.folder, self.name = self._repository.folder, self._repository.name
        self._raw_config = files.read_json(self.folder / files.CONFIG)
        self.config = Qwen3Config.from_dict(self._raw_config)

    @property
    def generation_config(self) -> dict[str, Any]:
        return files.read_json(self.folder / files.GENERATION_CONFIG, optional=True)

    @property
    def end_tokens(self) -> set[int]:
        """Those of both configs, each of which may give a number or a list."""
        named = [source.get("eos_token_id") for source in (self._raw_config, self.generation_config)]
        return {
            token for each in named for token in (each if isinstance(each, list) else [each]) if isinstance(token, int)
        }

    def load_model(self, progress: Progress = no_progress) -> LanguageModel:
        """The model over the mapped files, in their own precision."""
        if self._repository:
            self._repository.download_weights(progress)
        return fill_model(empty_model(self.config), map_tensors(self._weight_paths()))

    def version(self) -> str:
        """Changes whenever the weights or their meaning do, also in place."""
        stats = [path.stat() for path in self._weight_paths()]
        return fingerprint(self.config, [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats])

    def _weight_paths(self) -> list[Path]:
        return [self.folder / name for name in files.weight_files(self.folder)]
