"""Tests for `vocfv download`, against a local HTTP server."""

import hashlib
import io
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from helpers import run_vocfv

from voc_fv.datasets import download

IMAGE_PATH = "VOCdevkit/VOC2012/JPEGImages/1.jpg"
IMAGE_BYTES = bytes(range(256)) * 4000


class MirrorRequestHandler(BaseHTTPRequestHandler):
    """Serves `server.content` up to `server.truncation_offset`, and records each request's Range header."""

    def do_GET(self):
        server = self.server
        server.range_headers.append(self.headers.get("Range"))
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if server.supports_ranges else 0
        if self.path != "/voc2012/set.tar" or start >= len(server.content):
            return self.send_error(416 if start else 404)
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(server.content) - start))
        self.end_headers()
        self.wfile.write(server.content[start : server.truncation_offset])

    def log_message(self, *_):
        pass


@pytest.fixture
def mirror(monkeypatch):
    """Yield a local HTTP server with one archive, which replaces the voc2012 archives."""
    server = HTTPServer(("127.0.0.1", 0), MirrorRequestHandler)
    server.range_headers = []
    server.supports_ranges = True
    server.truncation_offset = None

    def set_archive(*extra_members):
        """Serve a tar archive of one image and the empty `extra_members`, and register its checksum."""
        buffer = io.BytesIO()
        with tarfile.open(fileobj=buffer, mode="w") as archive:
            image = tarfile.TarInfo(IMAGE_PATH)
            image.size = len(IMAGE_BYTES)
            archive.addfile(image, io.BytesIO(IMAGE_BYTES))
            for member in extra_members:
                archive.addfile(member)
        server.content = buffer.getvalue()
        archive_entry = download.Archive("voc2012/set.tar", hashlib.md5(server.content).hexdigest())
        monkeypatch.setitem(download.ARCHIVES, "voc2012", (archive_entry,))

    def run_download(fails=False, url_path=""):
        """Run `vocfv download` with `url_path` on this server as the mirror. `fails` is the expected outcome."""
        url = f"http://127.0.0.1:{server.server_port}/{url_path}"
        return run_vocfv("download", "voc2012", "data", "--mirror", url, expect_failure=fails)

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    server.set_archive = set_archive
    server.run_download = run_download
    set_archive()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_archive_is_downloaded_and_extracted_once(mirror):
    assert Path(mirror.run_download().stdout.strip()) == Path("data/VOCdevkit/VOC2012")
    mirror.run_download()
    assert Path("data", IMAGE_PATH).read_bytes() == IMAGE_BYTES and len(mirror.range_headers) == 1
    assert not list(Path("data").glob("*.tar*"))


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_interrupted_download_is_resumed(mirror, supports_ranges):
    mirror.supports_ranges = supports_ranges
    mirror.truncation_offset = 600_000
    assert "Run again to resume" in mirror.run_download(fails=True).stderr
    mirror.truncation_offset = None
    mirror.run_download()
    assert mirror.range_headers == [None, "bytes=600000-"] and Path("data", IMAGE_PATH).read_bytes() == IMAGE_BYTES


@pytest.mark.parametrize("name", ["set.tar", "set.tar.partial"])
def test_complete_archive_in_the_output_directory_is_reused(mirror, name):
    Path("data").mkdir()
    Path("data", name).write_bytes(mirror.content)
    mirror.truncation_offset = 0
    mirror.run_download()
    assert Path("data", IMAGE_PATH).exists() and Path("data/set.tar").exists() == (name == "set.tar")


def test_checksum_mismatch_extracts_nothing(mirror):
    mirror.content = mirror.content[:-1] + b"x"
    assert "checksum" in mirror.run_download(fails=True).stderr
    assert not list(Path("data").glob("[!.]*"))


def test_missing_archive_reports_http_404(mirror):
    assert "404" in mirror.run_download(fails=True, url_path="elsewhere").stderr


@pytest.mark.parametrize("member_type", ["parent", "absolute", "link"])
def test_nothing_is_extracted_outside_the_output_directory(mirror, member_type, tmp_path):
    member = tarfile.TarInfo(
        {"parent": "../outside", "absolute": str(tmp_path / "outside"), "link": "symlink"}[member_type]
    )
    if member_type == "link":
        member.type, member.linkname = tarfile.SYMTYPE, ".."
    mirror.set_archive(member)
    assert "Nothing was extracted" in mirror.run_download(fails=True).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["data"] and not Path("data", IMAGE_PATH).exists()


def test_mirror_can_be_a_flat_local_or_remote_directory(mirror):
    Path("my archives").mkdir()
    Path("my archives/set.tar").write_bytes(mirror.content)
    run_vocfv("download", "voc2012", "copied", "--mirror", "my archives")
    mirror.run_download(url_path="voc2012")
    assert Path("copied", IMAGE_PATH).read_bytes() == Path("data", IMAGE_PATH).read_bytes() == IMAGE_BYTES
    assert Path("my archives/set.tar").exists()
