"""The `info` command: describes a stage file."""

import json
from pathlib import Path

from voc_fv import store
from voc_fv.evaluation.formatting import format_aligned_table
from voc_fv.support.files import format_bytes
from voc_fv.support.settings import flatten_settings


def describe_file(path: Path) -> str:
    """Return the datasets, settings, input digests and timings of the stage file at `path`, as text."""
    is_partial = path.suffix == ".partial"
    with store.open_stage_file(path, verify_checksum=not is_partial) as file:
        header = file.header
        datasets = file.describe_arrays()
        versions = f"format {file.format_version}, algorithm {header.algorithm_version}"
        settings = json.loads(file.read("config")) if "config" in file else header.settings
    input_digests = header.data_digests | header.lineage
    rows_by_title: dict[str, list[tuple[str, ...]]] = {
        "Datasets": [(name, " x ".join(map(str, shape)), dtype) for name, (shape, dtype) in datasets.items()],
        "Settings": [(key, json.dumps(value)) for key, value in flatten_settings(settings)],
        "Inputs (digests)": [(name, digest) for name, digest in input_digests.items() if name != path.name],
        "Time": [(label, f"{seconds:.1f} s", header.devices[label]) for label, seconds in header.timings.items()],
    }
    state = "UNFINISHED, from" if is_partial else "written by"
    sections = [f"{path}: {state} `vocfv {header.stage}` ({format_bytes(path.stat().st_size)}; {versions})"]
    for title, rows in rows_by_title.items():
        if rows:
            indented_rows = [("", *row) for row in rows]
            sections.append(f"{title}\n{format_aligned_table(indented_rows, left_column_count=4)}")
    return "\n\n".join(sections)
