"""The code examples in the documentation run, and its relative links resolve."""

import csv
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import create_striped_image, write_class_directories

REPOSITORY_ROOT = Path(__file__).parent.parent
DOCS_DIRECTORY = REPOSITORY_ROOT / "docs"
MARKDOWN_PATHS = [*sorted(DOCS_DIRECTORY.glob("*.md")), *sorted(REPOSITORY_ROOT.glob("*.md"))]


def extract_code_blocks(page_name, language):
    """Return the contents of the fenced code blocks in `language` from the page `page_name` of the documentation."""
    markdown = (DOCS_DIRECTORY / page_name).read_text(encoding="utf-8")
    return re.findall(rf"```{language}\n(.*?)```", markdown, re.DOTALL)


def list_heading_anchors(path):
    """Return the URL fragment of each heading in the Markdown file at `path`."""
    headings = re.findall("^#+ (.+)", path.read_text("utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page_name", ["python.md", "equations.md", "features.md"])
def test_python_examples_pass_their_assertions(page_name):
    examples = extract_code_blocks(page_name, "python")
    assert examples
    assert all("assert" in example for example in examples)
    exec("\n".join(examples), {})


@pytest.mark.skipif(sys.platform == "win32", reason="requires a POSIX shell")
def test_walkthrough_commands_produce_the_documented_outputs(capsys):
    write_class_directories(Path("photos"), 12)
    Path("new").mkdir()
    create_striped_image(["down"], np.random.default_rng(9)).save("new/garden.jpg")
    script = ['vocfv() { "$0" -m voc_fv "$@"; }', *extract_code_blocks("walkthrough.md", "sh")]
    environment = os.environ | {"PYTHONPATH": str(REPOSITORY_ROOT)}
    subprocess.run(["sh", "-ec", "\n".join(script), sys.executable], env=environment, check=True)
    assert Path("maps/garden.evidence.png").exists()
    assert Path("work/quick/report.html").exists()
    assert next(csv.DictReader(Path("predictions.csv").read_text().splitlines()))["labels"] == "down"
    (python_example,) = extract_code_blocks("walkthrough.md", "python")
    exec(python_example, {})
    assert "['down']" in capsys.readouterr().out


@pytest.mark.parametrize("path", MARKDOWN_PATHS, ids=lambda path: path.name)
def test_relative_links_resolve_to_existing_files_and_headings(path):
    for link in re.findall(r"\]\((?!http)(.+?)\)", path.read_text("utf-8")):
        relative_path, _, anchor = link.partition("#")
        target_path = path.parent / relative_path if relative_path else path
        assert target_path.exists()
        if anchor:
            assert anchor in list_heading_anchors(target_path)
