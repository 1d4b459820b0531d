"""The cache of things that can be rebuilt: packed weights and compiled kernels."""

import atexit
import hashlib
import json
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

import platformdirs

from qwen3cli.errors import Qwen3Error

log = logging.getLogger(__name__)
MANIFEST = "manifest.json"


def cache_root() -> Path:
    return Path(os.environ.get("QWEN3_CACHE_DIR") or platformdirs.user_cache_dir("qwen3cli")).expanduser().absolute()


def fingerprint(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def model_entry(model: str) -> Path:
    """Where all that is derived from one model lies, below the root."""
    readable = re.sub(r"[^\w.-]", "_", Path(model).name, flags=re.ASCII)[:64]
    return Path("models", f"{readable}-{fingerprint(model)}")


def cached_folder(name: Path, key: str, build: Callable[[Path], None]) -> Path:
    """The entry `name` in its version `key`, built now unless it is there and whole. It replaces older versions."""
    entry = cache_root() / name
    if _is_whole(entry / key):
        return entry / key
    try:
        entry.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=entry).close()
    except OSError as error:
        log.warning("Cannot write to %s (%s), so this work is not kept. Set QWEN3_CACHE_DIR.", entry, error.strerror)
        entry = _temporary_root() / name
    try:
        return _build_once(entry, key, build)
    except OSError as error:
        raise Qwen3Error(
            f"Cannot write to {entry}: {error.strerror}. Free some space, or set QWEN3_CACHE_DIR."
        ) from error


def _build_once(entry: Path, key: str, build: Callable[[Path], None]) -> Path:
    from filelock import FileLock  # slow to import, and a warm start does without

    with FileLock(entry / "lock"):
        if _is_whole(entry / key):  # another process was first
            return entry / key
        for stale in filter(Path.is_dir, entry.iterdir()):
            shutil.rmtree(stale, ignore_errors=True)
        partial = Path(tempfile.mkdtemp(prefix="partial-", dir=entry))
        try:
            build(partial)
            for path in partial.iterdir():
                with path.open("r+b") as file:
                    os.fsync(file.fileno())
            (partial / MANIFEST).write_text(json.dumps(_sizes(partial)))
            return partial.rename(entry / key)
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def _sizes(folder: Path) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in folder.iterdir() if path.name != MANIFEST}


def _is_whole(folder: Path) -> bool:
    try:
        return bool(json.loads((folder / MANIFEST).read_bytes()).items() <= _sizes(folder).items())
    except (OSError, ValueError):
        return False


@cache
def _temporary_root() -> Path:
    folder = tempfile.mkdtemp(prefix="qwen3cli-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
