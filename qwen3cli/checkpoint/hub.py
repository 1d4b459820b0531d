"""Checkpoints from the Hugging Face Hub, through its own cache."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx2
from huggingface_hub import constants, errors, hf_hub_download, model_info, snapshot_download
from huggingface_hub.utils.tqdm import tqdm

from qwen3cli.checkpoint.catalog import SMALLEST_MODEL
from qwen3cli.checkpoint.files import FileSet, refuse_other_formats
from qwen3cli.errors import Qwen3Error
from qwen3cli.progress import Advance, Progress

ANSWER_TIMEOUT_S = 15


def _silent_bar(advance: Advance = lambda _: None) -> type[tqdm]:
    """huggingface_hub reports progress only to a tqdm class."""

    class Bar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})
            advance(options.get("initial", 0))

        def update(self, n: float | None = 1) -> None:
            advance(n or 0)

    return Bar


class HubRepository:
    """Opening one fetches its small files, so that an unusable model is refused before its weights are downloaded."""

    def __init__(self, name: str, revision: str | None, offline: bool, files: FileSet) -> None:
        self.name, self._revision, self._files = name, revision, files
        self._sizes: dict[str, int] = {}
        with self._explaining_errors():
            folder = self._cached_folder()
            absent = _absent(folder, [*files.required, *files.weights(folder)]) if folder else None
            if folder is None or absent:
                if offline or constants.HF_HUB_OFFLINE:
                    state = f"lacks {', '.join(absent)}" if absent else "is not downloaded, or not whole"
                    raise Qwen3Error(
                        f"{name} {state}, and offline mode is on. Run once without --offline and HF_HUB_OFFLINE."
                    )
                folder = self._download_small_files()
        self.folder = folder

    def _cached_folder(self) -> Path | None:
        try:
            return Path(
                snapshot_download(
                    self.name, revision=self._revision, allow_patterns=self._files.small, local_files_only=True
                )
            )
        except errors.LocalEntryNotFoundError:
            return None

    def _download_small_files(self) -> Path:
        # Asked first because it has a time limit, and because snapshot_download hides some failures.
        listing = model_info(self.name, revision=self._revision, files_metadata=True, timeout=ANSWER_TIMEOUT_S)
        self._sizes = {file.rfilename: file.size or 0 for file in listing.siblings or []}
        refuse_other_formats(self._sizes)
        return Path(
            snapshot_download(
                self.name,
                revision=self._revision,
                allow_patterns=self._files.small,
                etag_timeout=ANSWER_TIMEOUT_S,
                tqdm_class=_silent_bar(),
            )
        )

    def download_weights(self, progress: Progress) -> None:
        absent = _absent(self.folder, self._files.weights(self.folder))
        if not absent:
            return
        if unlisted := [name for name in absent if name not in self._sizes]:
            raise Qwen3Error(f"{self.name} has no {unlisted[0]}. Only safetensors checkpoints can be loaded.")
        size, free = sum(self._sizes[name] for name in absent), shutil.disk_usage(self.folder).free
        if size > free:
            raise Qwen3Error(
                f"{self.name} needs {size / 1e9:.1f} GB of disk, and {free / 1e9:.1f} GB is free in "
                f"{constants.HF_HUB_CACHE}. Free some space, set HF_HOME, or choose a smaller model."
            )
        with self._explaining_errors(), progress(f"Downloading {self.name} ({size / 1e9:.1f} GB)", size) as advance:
            for name in absent:
                commit = self.folder.name
                hf_hub_download(
                    self.name, name, revision=commit, etag_timeout=ANSWER_TIMEOUT_S, tqdm_class=_silent_bar(advance)
                )

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except errors.HFValidationError as error:
            raise Qwen3Error(f"{self.name!r} is not a folder, a short name such as 0.6b, or a Hub id.") from error
        except (OSError, httpx2.HTTPError, errors.XetDownloadError) as error:
            other = "" if self.name == SMALLEST_MODEL else f", or try the small -m {SMALLEST_MODEL}"
            raise Qwen3Error(f"{self._explain(error)}\nYou can also pass a local folder with -m{other}.") from error

    def _explain(self, error: BaseException) -> str:
        if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
            return self._explain(error.__cause__)
        if isinstance(error, errors.RevisionNotFoundError):
            return f"{self.name} has no revision {self._revision!r}."
        if isinstance(error, errors.RepositoryNotFoundError) and not isinstance(error, errors.GatedRepoError):
            return f"The Hub has no model {self.name}. Check the name, or set HF_TOKEN if it is private."
        if isinstance(error, errors.HfHubHTTPError):
            status = error.response.status_code
            if status in (401, 403):
                return f"The Hub refused access to {self.name} (HTTP {status}). Check HF_TOKEN, or set HF_ENDPOINT."
            trouble = "is limiting requests" if status == 429 else "failed"
            return f"The Hub {trouble} (HTTP {status}) while fetching {self.name}. Try again later."
        if isinstance(error, httpx2.HTTPError):
            return f"Cannot reach {constants.ENDPOINT} for {self.name} ({error}). Check the network and HF_ENDPOINT."
        return f"The download of {self.name} failed: {str(error).splitlines()[0]}"


def _absent(folder: Path, names: list[str]) -> list[str]:
    return [name for name in names if not (folder / name).exists()]
