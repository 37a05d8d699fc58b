"""Identifies the data set of a work directory's model, so that a run on other data does not replace that model.

The record is stored in the manifest. In both functions, `label_digests` holds a digest of each image's labels, by
the content digest of the image.
"""

from collections.abc import Mapping
from pathlib import Path

from voc_fv.workflow.manifest import Manifest

MAX_RECORDED_IMAGES = 64


def record_dataset(manifest: Manifest, root: Path, label_digests: Mapping[str, str]) -> None:
    """Save the data set's `root`, its image count and a sample of its `label_digests` in `manifest`."""
    sample = dict(sorted(label_digests.items())[:MAX_RECORDED_IMAGES])
    manifest.dataset_record = {"root": str(root.resolve()), "count": len(label_digests), "sample": sample}
    manifest.save()


def find_conflicting_dataset(manifest: Manifest, root: Path, label_digests: Mapping[str, str]) -> Path | None:
    """Return the root of the data set in `manifest` if its model exists and the data set at `root` is another one.

    An edited, copied or moved data set counts as the same one.
    """
    record = manifest.dataset_record
    if "root" not in record or not (manifest.directory / "model.h5").exists():
        return None
    recorded_root = Path(record["root"])
    sample = record.get("sample", {})
    if recorded_root == root.resolve():
        is_same = not sample or any(image_digest in label_digests for image_digest in sample)
    else:
        match_count = sum(label_digests.get(image_digest) == labels for image_digest, labels in sample.items())
        is_copied = match_count == len(sample) and len(label_digests) == record.get("count")
        is_moved = not recorded_root.exists() and 2 * match_count > len(sample)
        is_same = is_copied or is_moved
    return None if is_same else recorded_root
