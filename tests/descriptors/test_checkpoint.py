"""The digest of a checkpoint's files."""

import os
from pathlib import Path
from types import SimpleNamespace

from voc_fv.descriptors.pretrained.checkpoint import Checkpoint


def test_digest_changes_when_weights_are_overwritten_and_ctime_is_the_creation_time(tmp_path, monkeypatch):
    def simulate_windows_stat(path, **options):
        status = os.stat(path, **options)  # noqa: PTH116
        fields = {name: getattr(status, name) for name in dir(status) if name.startswith("st_")}
        return SimpleNamespace(**fields | {"st_ctime": 0, "st_ctime_ns": 0})

    monkeypatch.setattr("voc_fv.descriptors.pretrained.checkpoint._resolve_directory", lambda _: tmp_path)
    monkeypatch.setattr(Path, "stat", simulate_windows_stat)
    checkpoint = Checkpoint(str(tmp_path))
    weights_path = tmp_path / "model.safetensors"
    weights_path.write_bytes(b"old weights")
    os.utime(weights_path, (0, 0))
    old_digest = checkpoint.compute_digest()
    weights_path.write_bytes(b"new weights")
    assert checkpoint.compute_digest() != old_digest
