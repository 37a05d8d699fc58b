"""Reader for LabelMe annotations: a JSON file for each image."""

from voc_fv.datasets.file_index import FileIndex
from voc_fv.datasets.formats.cells import extract_labels
from voc_fv.datasets.rows import RowSet, create_positive_labels
from voc_fv.datasets.types import DataSettings
from voc_fv.errors import DataError


def read_labelme(file_index: FileIndex, data: DataSettings) -> RowSet:
    """Read the LabelMe sidecars in `file_index`. The labels are the set flags and shape labels; `data` is unused."""
    row_set = RowSet("LabelMe annotations")
    for image, sidecar in file_index.find_sidecars(".json").items():
        document = file_index.read_json(sidecar)
        if not isinstance(document, dict) or "shapes" not in document:
            continue
        try:
            flags = [flag for flag, is_set in (document.get("flags") or {}).items() if is_set]
            labels = create_positive_labels(flags + extract_labels(document["shapes"]))
        except (AttributeError, ValueError):
            raise DataError(
                f"{file_index.metadata_files[sidecar]}: not a LabelMe file: a shape has no label."
            ) from None
        row_set.add_sidecar_row(file_index, image, sidecar).labels = labels
    return row_set
