"""Reader for Label Studio's JSON export: a list of tasks, or a file for each task."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from voc_fv.datasets.file_index import FileIndex
from voc_fv.datasets.path_names import find_split_in_name, get_file_name
from voc_fv.datasets.rows import RowSet
from voc_fv.datasets.setting_hints import format_setting
from voc_fv.datasets.types import DataSettings
from voc_fv.errors import DataError, format_name_list
from voc_fv.sources import has_item_suffix

QUESTION_TYPES = ("choices", "taxonomy")


class Answer(NamedTuple):
    """One label of an annotation."""

    control: str  # the `from_name` of its result
    is_region: bool  # it labels a box, polygon or other region, and answers no question
    label: str
    ancestors: tuple[str, ...]  # the taxonomy nodes above `label`


class Task(NamedTuple):
    """One image and its accepted annotations."""

    label_file: str  # the export's relative path
    location: str
    image: str
    annotations: list[set[Answer]]


def read_label_studio(file_index: FileIndex, data: DataSettings) -> RowSet:
    """Read the exports in `file_index`. `data.label_column` selects the results of one `from_name`."""
    row_set = RowSet("a Label Studio export")
    unused_types: set[str] = set()
    tasks = [
        task
        for file in file_index.select_metadata_files(".json")
        for task in _parse_tasks(file_index, file, unused_types)
    ]
    if not tasks:
        return row_set
    export_path = file_index.metadata_files[tasks[0].label_file]
    answers = {answer for task in tasks for annotation in task.annotations for answer in annotation}
    controls = sorted({answer.control for answer in answers})
    if not answers and unused_types:
        raise DataError(f"{export_path}: results of the type {format_name_list(sorted(unused_types))} define no class.")
    if data.label_column and data.label_column not in controls:
        raise DataError(
            f"data.label_column: no labels in {export_path} have the from_name '{data.label_column}'. "
            f"It has {format_name_list(controls, 12)}."
        )
    questions = sorted({answer.control for answer in answers if not answer.is_region})
    is_qualified = not data.label_column and bool(questions) and len(controls) > 1
    if is_qualified:
        row_set.warnings.append(
            f"{export_path}: {format_name_list(controls, 12)} ask different questions, "
            "so each choice is a class FROM_NAME=CHOICE. "
            f"To learn one question: {format_setting('label_column', questions[0])}"
        )
    if unused_types:
        row_set.warnings.append(
            f"{export_path}: results of the type {format_name_list(sorted(unused_types), 12)} are not used."
        )
    selected_answers = {answer for answer in answers if data.label_column in ("", answer.control)}
    _add_rows(row_set, file_index, tasks, _create_class_names(selected_answers, is_qualified))
    return row_set


def _create_class_names(answers: set[Answer], is_qualified: bool) -> dict[Answer, str]:
    """Map `answers` to class names. A taxonomy label that has several parents is named by its whole path."""
    path_counts = Counter((answer.control, answer.is_region, answer.label) for answer in answers)
    class_names = {}
    for answer in answers:
        is_ambiguous = path_counts[answer.control, answer.is_region, answer.label] > 1
        name = "/".join([*answer.ancestors, answer.label]) if is_ambiguous else answer.label
        class_names[answer] = f"{answer.control}={name}" if is_qualified and not answer.is_region else name
    return class_names


def _add_rows(row_set: RowSet, file_index: FileIndex, tasks: list[Task], class_names: dict[Answer, str]) -> None:
    """Add `tasks` to `row_set`, labeled with those of their answers that are in `class_names`."""
    annotated_files = {task.label_file for task in tasks if task.annotations}
    skipped_locations = []
    for task in tasks:
        split = find_split_in_name(get_file_name(task.label_file))
        if not task.annotations and (split != "test" or task.label_file in annotated_files):
            skipped_locations.append(task.location)
            row_set.used_files.add(task.label_file)
            continue
        label_sets = set()
        for annotation in task.annotations:
            label_sets.add(frozenset(class_names[answer] for answer in annotation if answer in class_names))
        labels = sorted(next(iter(label_sets))) if len(label_sets) == 1 else None
        row = row_set.add_row(file_index, task.label_file, task.image, labels, split, task.location)
        if len(label_sets) > 1:
            row.error = f"{task.location}: its annotations disagree. Delete one, or mark one as ground truth."
    if skipped_locations:
        row_set.warnings.append(
            f"{skipped_locations[0]}: not used, since it has no annotation ({len(skipped_locations)} tasks in all)."
        )
    if empty_locations := [row.origin for row in row_set.rows if row.labels == {}]:
        row_set.warnings.append(
            f"{empty_locations[0]}: it has no label ({len(empty_locations)} in all), so it is treated as negative "
            "for all classes."
        )


def _parse_tasks(file_index: FileIndex, file: str, unused_types: set[str]) -> Iterator[Task]:
    """Yield the tasks of `file`, if it is an export. Adds result types with no labels to `unused_types`."""
    content = file_index.read_json(file)
    entries: list[Any] = content if isinstance(content, list) else [content]
    if not all(isinstance(entry, dict) and isinstance(entry.get("data"), dict) for entry in entries):
        return
    if not any("annotations" in entry or "completions" in entry for entry in entries):
        return
    for number, entry in enumerate(entries, 1):
        location = f"{file_index.metadata_files[file]}, task {entry.get('id', number)}"
        image = _find_image_reference(entry["data"])
        if not isinstance(image, str):
            raise DataError(
                f"{location}: its 'data' must name one image, but has {format_name_list(entry['data'], 12)}."
            )
        try:
            submitted = [
                annotation
                for annotation in entry.get("annotations", entry.get("completions")) or ()
                if not annotation.get("was_cancelled") and not annotation.get("skipped")
            ]
            accepted = [annotation for annotation in submitted if annotation.get("ground_truth")] or submitted
            annotations = [set(_parse_results(annotation["result"] or [], unused_types)) for annotation in accepted]
        except (LookupError, TypeError, AttributeError):
            raise DataError(f"{location}: each annotation must have a 'result' list of types and values.") from None
        yield Task(file, location, image, annotations)


def _find_image_reference(task_data: dict[str, object]) -> object:
    """Return the "image" field of `task_data`, or else its first value that is an image path or URL, or None."""
    if image := task_data.get("image"):
        return image
    for value in task_data.values():
        if isinstance(value, str) and (has_item_suffix(value) or has_item_suffix(value.partition("?")[0])):
            return value
    return None


def _parse_results(results: list[dict[str, Any]], unused_types: set[str]) -> Iterator[Answer]:
    """Yield the labels in `results`; for a taxonomy, the last node of each path. A relation has no 'value'."""
    for result in results:
        value = result.get("value") or {}
        keys = [key for key in value if key in QUESTION_TYPES or key.endswith("labels")]
        if not keys:
            unused_types.add(str(result["type"]))
        for key in keys:
            for label in value[key] if isinstance(value[key], list) else [value[key]]:
                path = tuple(map(str, label if isinstance(label, list) else [label]))
                yield Answer(str(result.get("from_name", "")), key not in QUESTION_TYPES, path[-1], path[:-1])
