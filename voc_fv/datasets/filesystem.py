"""Directory traversal and text file reading. Traversal skips hidden files, system directories and vocfv's outputs."""

import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from voc_fv.errors import DataError
from voc_fv.images.evidence_files import is_evidence_file

IGNORED_DIRECTORIES = (
    "__MACOSX",
    "@eaDir",
    "__pycache__",
    "$RECYCLE.BIN",
    "System Volume Information",
    "lost+found",
    "network-outputs",
)
WORK_DIRECTORY_MARKER = ".vocfv"  # a file that vocfv writes in each of its work directories
# The files and subdirectories that vocfv creates in a work directory.
OUTPUT_NAME_PATTERN = re.compile(
    r".*\.(h5|partial|tmp|changed-\d+)|results|results\.json|images\.json|report\.html|sweep"
    r"|demo-images|[0-9a-f]{24}"  # a sweep names its directories by cache key
)


class DirectoryListing(NamedTuple):
    """The visible files of one directory."""

    prefix: str  # its NFC path relative to the traversal's root: "" or, for example, "cat/"
    path: Path
    names: list[str]  # its file names, excluding hidden files and vocfv's outputs
    is_empty: bool = False  # it has no visible file or subdirectory, or is unreadable
    is_in_work_directory: bool = False  # it is a work directory other than the root, or is inside one

    def get_paths_by_name(self) -> dict[str, Path]:
        """Return the path of each file, keyed by its NFC path relative to the traversal's root."""
        return {self.prefix + normalize_unicode(name): self.path / name for name in self.names}


def walk_directory(root: Path) -> Iterator[DirectoryListing]:
    """Yield a listing of `root` and of each directory below it, top-down, following symlinks that form no cycle.

    Unreadable directories are yielded last, as empty listings.
    """
    errors: list[OSError] = []
    work_directories: set[Path] = set()
    resolved_ancestors: dict[Path, list[Path]] = {}  # by directory: the real paths from `root` down to it
    for directory_name, subdirectory_names, file_names in os.walk(root, followlinks=True, onerror=errors.append):
        directory = Path(directory_name)
        has_marker = WORK_DIRECTORY_MARKER in file_names
        prefix = "".join(f"{part}/" for part in directory.relative_to(root).parts)
        ancestors = [*resolved_ancestors.get(directory.parent, ()), Path(os.path.realpath(directory))]
        resolved_ancestors[directory] = ancestors
        if (has_marker and prefix) or directory.parent in work_directories:
            work_directories.add(directory)
        file_names = [
            name for name in _filter_visible_names(file_names, has_marker) if not is_evidence_file(directory, name)
        ]
        subdirectory_names[:] = [
            name
            for name in _filter_visible_names(subdirectory_names, has_marker)
            if name not in IGNORED_DIRECTORIES and not _is_symlink_cycle(directory / name, ancestors)
        ]
        is_empty = not (file_names or subdirectory_names)
        yield DirectoryListing(
            normalize_unicode(prefix), directory, file_names, is_empty, directory in work_directories
        )
    for error in errors:
        directory = Path(error.filename)
        if directory != root:
            prefix = f"{directory.relative_to(root).as_posix()}/"
            yield DirectoryListing(normalize_unicode(prefix), directory, [], is_empty=True)


def _filter_visible_names(names: list[str], is_work_directory: bool) -> list[str]:
    """Return the entry `names` that are not hidden and, if `is_work_directory`, are not vocfv's outputs."""
    visible_names = [name for name in names if not name.startswith(".")]
    if is_work_directory:
        return [name for name in visible_names if not OUTPUT_NAME_PATTERN.fullmatch(name)]
    return visible_names


def _is_symlink_cycle(directory: Path, ancestors: list[Path]) -> bool:
    """Return whether `directory` is a symlink to one of the resolved `ancestors`, or to a directory above one."""
    if not directory.is_symlink():
        return False
    target = os.path.realpath(directory)
    return any(ancestor.is_relative_to(target) for ancestor in ancestors)


def contains_user_files(path: Path) -> bool:
    """Return whether `path` is, or contains, a visible file that vocfv did not create."""
    if path.name in IGNORED_DIRECTORIES:
        return False
    if OUTPUT_NAME_PATTERN.fullmatch(path.name) and os.path.lexists(path.parent / WORK_DIRECTORY_MARKER):
        return False
    return not path.is_dir() or any(listing.names for listing in walk_directory(path))


def list_visible_files(directory: Path) -> dict[str, Path]:
    """Return the visible files under `directory`, keyed and sorted by relative path. Skips nested work directories."""
    paths_by_name: dict[str, Path] = {}
    for listing in walk_directory(directory):
        if not listing.is_in_work_directory:
            paths_by_name |= listing.get_paths_by_name()
    return {name: paths_by_name[name] for name in sorted(paths_by_name)}


def normalize_unicode(text: str) -> str:
    """Return `text` in Unicode NFC. macOS stores file names decomposed, whereas label files are usually composed."""
    return unicodedata.normalize("NFC", text)


def read_text(path: Path) -> str:
    """Return the UTF-8 text of `path`, without a byte order mark. Raises `DataError` if it cannot be read."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise create_encoding_error(path) from None
    except OSError as error:
        raise DataError(f"{path}: cannot read it: {error.strerror}.") from None


def create_encoding_error(path: Path) -> DataError:
    """Return the error for a text file at `path` that is not valid UTF-8."""
    advice = "" if path.suffix.lower() == ".xml" else " (in a spreadsheet: 'CSV UTF-8')"
    return DataError(f"{path}: the text is not UTF-8. Save it as UTF-8{advice}.")


def read_text_prefix(path: Path, max_characters: int = 2**16) -> str:
    """Return up to `max_characters` from the start of `path`, for format detection, or "" if it is unreadable.

    Invalid bytes are replaced and NULs are removed. Use `read_text` to read a file for parsing.
    """
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            return file.read(max_characters).replace("\0", "")
    except OSError:
        return ""


def read_numbered_lines(path: Path) -> list[tuple[int, str]]:
    """Return the 1-based line number and the stripped NFC text of each non-blank line of `path`."""
    lines = map(str.strip, normalize_unicode(read_text(path)).split("\n"))
    return [(line_number, line) for line_number, line in enumerate(lines, 1) if line]
