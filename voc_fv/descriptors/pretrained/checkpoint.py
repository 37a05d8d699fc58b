"""Locates the files of a pretrained network, in a directory or on the Hugging Face hub, and computes their digest."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from voc_fv.errors import ConfigError, create_missing_extra_error

CONFIG_FILE = "config.json"
# Weights in PyTorch's own format are pickles, which can execute code, so they are never downloaded.
WEIGHTS_PATTERN = "model*.safetensors"
PROCESSOR_FILE = "preprocessor_config.json"
NESTED_PROCESSOR_FILE = "processor_config.json"
FILE_PATTERNS = [CONFIG_FILE, PROCESSOR_FILE, WEIGHTS_PATTERN, "model.safetensors.index.json"]


@dataclass(frozen=True)
class Checkpoint:
    """A reference to the files of a pretrained network."""

    model: str  # a directory, or an id on the hub
    revision: str | None = None  # a commit, tag or branch on the hub

    @property
    def directory(self) -> Path:
        """The local directory that contains the files. They are downloaded on first use."""
        return _resolve_directory(self)

    @property
    def commit(self) -> str | None:
        """The hub commit of the files, which is the name of their cache directory. None for a local model."""
        return None if self.directory == Path(self.model).expanduser() else self.directory.name

    def compute_digest(self) -> str:
        """Return the digest of the files' current contents, which change if a program saves new weights there."""
        patterns = (
            FILE_PATTERNS if (self.directory / PROCESSOR_FILE).exists() else [*FILE_PATTERNS, NESTED_PROCESSOR_FILE]
        )
        paths = [path for pattern in patterns for path in sorted(self.directory.glob(pattern))]
        return _hash_files(tuple((path, _get_file_version(path)) for path in paths))

    def create_error(self, problem: str) -> ConfigError:
        """Return an error whose message is the model's name and revision, followed by `problem`."""
        revision_text = f" at revision {self.revision}" if self.revision else ""
        return ConfigError(f"descriptor.model: '{self.model}'{revision_text} {problem}")


@cache
def _resolve_directory(checkpoint: Checkpoint) -> Path:
    """Return the local directory of `checkpoint`, downloading it if needed. Raises `ConfigError` if it is unusable."""
    if not all(map(find_spec, ("torch", "transformers"))):
        raise create_missing_extra_error("A network descriptor", "deep")
    directory = Path(checkpoint.model).expanduser()
    if not directory.is_dir():
        directory = _download_snapshot(checkpoint)
    elif checkpoint.revision:
        raise checkpoint.create_error("is a directory, which has no revisions. Remove descriptor.revision.")
    if missing_files := _find_missing_files(directory):
        raise checkpoint.create_error(f"has no {' and no '.join(missing_files)}.")
    return directory


def _download_snapshot(checkpoint: Checkpoint) -> Path:
    """Return the directory of `checkpoint` in the hub's cache. The hub is contacted only if files are missing there."""
    from huggingface_hub import snapshot_download

    options = {"revision": checkpoint.revision, "allow_patterns": [*FILE_PATTERNS, NESTED_PROCESSOR_FILE]}
    with suppress(OSError, ValueError):
        cached_directory = Path(snapshot_download(checkpoint.model, local_files_only=True, **options))
        if not _find_missing_files(cached_directory):
            return cached_directory
    try:
        return Path(snapshot_download(checkpoint.model, **options))
    except Exception as error:  # raised by the hub's client or by its HTTP library
        raise checkpoint.create_error(
            f"is not a directory, and downloading it from the hub failed: {format_library_error(error)}"
        ) from None


def _find_missing_files(directory: Path) -> list[str]:
    """Return the names or glob patterns of the required files that are missing from `directory`."""
    missing_files = [pattern for pattern in (CONFIG_FILE, WEIGHTS_PATTERN) if not any(directory.glob(pattern))]
    if missing_files or is_timm_model(directory):
        return missing_files
    has_processor = (directory / PROCESSOR_FILE).exists() or (directory / NESTED_PROCESSOR_FILE).exists()
    return [] if has_processor else [PROCESSOR_FILE]


def is_timm_model(directory: Path) -> bool:
    """Return whether `directory` holds a timm model, whose preprocessing settings are a key of its config file."""
    return b'"pretrained_cfg"' in (directory / CONFIG_FILE).read_bytes()


def _get_file_version(path: Path) -> tuple[int, ...]:
    """Return the status fields that change when `path` is rewritten. On Windows, `st_ctime` is the creation time."""
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@cache
def _hash_files(versioned_paths: tuple[tuple[Path, tuple[int, ...]], ...]) -> str:
    """Return one digest of the files in `versioned_paths`, pairs of (path, version). A version only keys the cache."""
    hasher = hashlib.sha256()
    for path, _version in versioned_paths:
        with path.open("rb") as file:
            hasher.update(hashlib.file_digest(file, "sha256").digest())
    return hasher.hexdigest()[:24]


def format_library_error(error: Exception) -> str:
    """Return the message of a third-party `error` on one line, truncated to 300 characters."""
    # transformers wraps the cause of a failed import, such as a torchvision that was built for another PyTorch.
    while isinstance(error, ImportError) and isinstance(error.__cause__, Exception):
        error = error.__cause__
    return " ".join(str(error).split())[:300]
