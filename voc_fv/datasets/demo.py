"""A small multi-label dataset in VOC layout, cropped from scikit-image's sample photographs."""

import io
from pathlib import Path

import numpy as np
from PIL import Image

from voc_fv.support.files import write_atomically

DEMO_NOTICE = (
    "This was a demo: the real stages on collages of eight sample photographs, so its metrics do not predict results\n"
    "on real data. Next: vocfv run quick --data YOUR_IMAGES"
)
CLASS_NAMES = ("astronaut", "brick", "camera", "cat", "coffee", "coins", "grass", "gravel")  # in `skimage.data`
TILE_SIZE = 72  # in pixels; an image is 2 x 2 tiles
SPLIT_SIZES = {"trainval": 200, "test": 100}


def write_demo_set(root: Path) -> Path:
    """Write the deterministic demo dataset under `root`, skipping files that exist, and return `root`.

    An image's classes are the photographs from which its tiles are cropped.
    """
    from skimage import data

    photographs = [np.asarray(Image.fromarray(getattr(data, name)()).convert("RGB")) for name in CLASS_NAMES]
    rng = np.random.default_rng(0)
    files: dict[str, bytes] = {}
    for split_index, (split, image_count) in enumerate(SPLIT_SIZES.items()):
        # Training tiles come from the left halves and test tiles from the right, so the splits share no pixel.
        halves = [np.array_split(photograph, 2, axis=1)[split_index] for photograph in photographs]
        classes_by_id = {
            f"{split}{index:03}": rng.choice(len(halves), rng.integers(1, 4), replace=False)
            for index in range(image_count)
        }
        for image_id, class_indices in classes_by_id.items():
            tile_classes = rng.permutation(np.resize(class_indices, 4))
            files[f"JPEGImages/{image_id}.jpg"] = _create_collage([halves[index] for index in tile_classes], rng)
        files[f"ImageSets/Main/{split}.txt"] = "".join(f"{image_id}\n" for image_id in classes_by_id).encode()
        for class_index, class_name in enumerate(CLASS_NAMES):
            lines = []
            for image_id, class_indices in classes_by_id.items():
                label = 1 if class_index in class_indices else -1
                lines.append(f"{image_id} {label:2}\n")
            files[f"ImageSets/Main/{class_name}_{split}.txt"] = "".join(lines).encode()

    for relative_path, content in files.items():
        path = root / relative_path
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, content)
    return root


def _create_collage(images: list[np.ndarray], rng: np.random.Generator) -> bytes:
    """Return a JPEG of 2 x 2 tiles, one cropped from each of the four (H, W, 3) `images` at an offset from `rng`."""
    tiles = []
    for image in images:
        top = rng.integers(image.shape[0] - TILE_SIZE + 1)
        left = rng.integers(image.shape[1] - TILE_SIZE + 1)
        tiles.append(image[top : top + TILE_SIZE, left : left + TILE_SIZE])
    buffer = io.BytesIO()
    Image.fromarray(np.vstack([np.hstack(tiles[:2]), np.hstack(tiles[2:])])).save(buffer, "JPEG", quality=92)
    return buffer.getvalue()
