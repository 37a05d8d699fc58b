"""Downloads Pascal VOC from the official server or a mirror, with resumption, checksums and safe extraction."""

import hashlib
import logging
import tarfile
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.error import HTTPError, URLError
from urllib.request import Request, urlopen

from voc_fv.errors import DataError
from voc_fv.support.files import get_partial_path, lock_directory, require_disk_space
from voc_fv.support.progress import create_progress_bar

log = logging.getLogger(__name__)

OFFICIAL_BASE_URL = "https://thor.robots.ox.ac.uk/pascal/VOC/"
TIMEOUT_SECONDS = 60
CHUNK_BYTES = 2**18


class Archive(NamedTuple):
    """A tar archive to download."""

    path: str  # relative to OFFICIAL_BASE_URL
    md5: str


ARCHIVES = {
    "voc2007": (
        Archive("voc2007/VOCtrainval_06-Nov-2007.tar", "c52e279531787c972589f7e41ab4ae64"),
        Archive("voc2007/VOCtest_06-Nov-2007.tar", "b6e924de25625d8de591ea690078ad9f"),
    ),
    "voc2012": (Archive("voc2012/VOCtrainval_11-May-2012.tar", "6cd6e144f989b92b3379bac3b3de84fd"),),
}


def download_dataset(name: str, output_directory: Path, mirror: str | None = None) -> Path:
    """Download the dataset `name`, a key of `ARCHIVES`, extract it in `output_directory`, and return its root.

    `mirror` is a base URL or a local directory that replaces the official server. An archive that is already in
    `output_directory` is used and is not deleted.
    """
    root = output_directory / "VOCdevkit" / name.upper()
    with lock_directory(output_directory):
        for archive in ARCHIVES[name]:
            archive_path = output_directory / PurePosixPath(archive.path).name
            marker_path = root / f".{archive_path.stem}.unpacked"
            if marker_path.exists():
                log.info("%s is already extracted", archive_path.name)
            elif archive_path.exists():
                _verify_checksum(archive_path, archive.md5, "Move or delete the file, and run again.")
                _extract_archive(archive_path, output_directory, marker_path)
            else:
                download_path = get_partial_path(archive_path)
                _download_file(_list_candidate_urls(archive, mirror), download_path)
                try:
                    _verify_checksum(download_path, archive.md5, "It has been deleted: run again, or try --mirror.")
                except DataError:
                    download_path.unlink()
                    raise
                _extract_archive(download_path, output_directory, marker_path)
                download_path.unlink()
    return root


def _list_candidate_urls(archive: Archive, mirror: str | None) -> list[str]:
    """Return the URLs to try for `archive`. A `mirror` may have the official subdirectories or a flat layout."""
    if not mirror:
        return [OFFICIAL_BASE_URL + archive.path]
    is_local_directory = "://" not in mirror and Path(mirror).is_dir()
    base_url = Path(mirror).resolve().as_uri() if is_local_directory else mirror
    return [f"{base_url.rstrip('/')}/{path}" for path in (archive.path, PurePosixPath(archive.path).name)]


def _download_file(urls: list[str], output_path: Path) -> None:
    """Download the first of `urls` that exists to `output_path`, resuming after any bytes that it already has."""
    url, *fallback_urls = urls
    offset = output_path.stat().st_size if output_path.exists() else 0
    try:
        request = Request(url, headers={"Range": f"bytes={offset}-"} if offset else {})
        with urlopen(request, timeout=TIMEOUT_SECONDS) as response:
            if response.status != HTTPStatus.PARTIAL_CONTENT:  # the server is sending the whole file
                offset = 0
            content_length = int(response.headers.get("Content-Length", 0))
            require_disk_space(output_path, offset + 2 * content_length)  # for the archive and its extracted files
            total_bytes = offset + content_length if content_length else None
            progress_bar = create_progress_bar(None, output_path.stem, "B", total_bytes, offset, unit_scale=True)
            with progress_bar, output_path.open("ab" if offset else "wb") as file:
                while chunk := response.read(CHUNK_BYTES):
                    progress_bar.update(file.write(chunk))
        if output_path.stat().st_size < offset + content_length:
            raise ConnectionError("the connection closed early")
    except HTTPError as error:
        # Object stores respond with 403 for a missing key.
        if fallback_urls and error.code in (HTTPStatus.NOT_FOUND, HTTPStatus.FORBIDDEN):
            return _download_file(fallback_urls, output_path)
        if error.code != HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:  # 416: the file is already complete
            raise DataError(f"{url}: {error}. Try later, or try --mirror.") from None
    except ValueError:
        raise DataError(
            f"{url}: not a URL. --mirror must be a directory, or start with https://, http:// or file://"
        ) from None
    except (OSError, HTTPException) as error:
        cause = error.reason if isinstance(error, URLError) else error
        if fallback_urls and isinstance(cause, FileNotFoundError):
            return _download_file(fallback_urls, output_path)
        raise DataError(f"{url}: {cause}. Run again to resume, or try --mirror.") from None


def _verify_checksum(path: Path, expected_md5: str, advice: str) -> None:
    """Raise a `DataError` that ends with `advice` unless the file at `path` has the checksum `expected_md5`."""
    with path.open("rb") as file:
        actual_md5 = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
    if actual_md5 != expected_md5:
        raise DataError(f"{path}: its MD5 checksum is {actual_md5}; expected {expected_md5}. {advice}")


def _extract_archive(archive_path: Path, output_directory: Path, marker_path: Path) -> None:
    """Extract the tar file `archive_path` into `output_directory`, and then create the empty file `marker_path`.

    Raises `DataError` before writing if a member is not a regular file or resolves outside `output_directory`.
    """
    resolved_directory = output_directory.resolve()
    with tarfile.open(archive_path) as archive:
        members = [member for member in archive if not member.isdir()]
        for member in members:
            target_path = resolved_directory / member.name
            if not member.isfile() or not target_path.resolve().is_relative_to(resolved_directory):
                raise DataError(
                    f"{archive_path}: '{member.name}' is not a regular file, or is outside {output_directory}. "
                    "Nothing was extracted."
                )
        require_disk_space(output_directory, sum(member.size for member in members))
        for member in create_progress_bar(members, "extracting", "files"):
            target_path = resolved_directory / member.name
            member_file = archive.extractfile(member)
            assert member_file  # None only for a member that is not a regular file
            target_path.parent.mkdir(parents=True, exist_ok=True)
            content = member_file.read()
            # A file that is a prefix of the content was left by an interrupted extraction, and may be overwritten.
            if target_path.exists() and not content.startswith(target_path.read_bytes()):
                raise DataError(
                    f"{target_path}: exists and differs from the file in the archive. "
                    "Move it, or use another directory."
                )
            target_path.write_bytes(content)
    marker_path.parent.mkdir(parents=True, exist_ok=True)
    marker_path.touch()
