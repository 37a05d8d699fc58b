"""Draws docs/accuracy.svg from the tables in docs/results.md and docs/accuracy.md, which keeps them consistent."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

from voc_fv.evaluation.published import TABLE_1

DOCS_DIRECTORY = Path(__file__).parent.parent / "docs"
CPU_MINUTES_PATTERN = re.compile(r"^\| `([\w-]+)` \| ([\d.]+) min \|", re.MULTILINE)
TEST_MAP_PATTERN = re.compile(r"^\| `([\w-]+)` \| (\.\d+) \|", re.MULTILINE)
CONFIGS_LABELED_BELOW = {"ifk-sp", "sv", "ifk-fine-sp"}


def read_table_row(markdown: str, heading: str) -> list[str]:
    """Return the remaining cells of the first table row in `markdown` whose first cell is `heading`."""
    line = next(line for line in markdown.splitlines() if line.startswith(f"| {heading} |"))
    return [cell.strip() for cell in line.split("|")[2:-1]]


def main():
    results_page = (DOCS_DIRECTORY / "results.md").read_text(encoding="utf-8")
    accuracy_page = (DOCS_DIRECTORY / "accuracy.md").read_text(encoding="utf-8")
    config_names = read_table_row(results_page, "Config")
    map_by_config = dict(zip(config_names, read_table_row(results_page, "mAP, measured"), strict=True))
    map_by_config.update(TEST_MAP_PATTERN.findall(accuracy_page))
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "vocfv", "font.family": "sans-serif"})
    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    for config, cpu_minutes in CPU_MINUTES_PATTERN.findall(results_page):
        point = (float(cpu_minutes), float(map_by_config[config]))
        axes.plot(*point, "o", color="tab:gray" if config in TABLE_1 else "tab:blue")
        offset = (0, -14 if config in CONFIGS_LABELED_BELOW else 7)
        axes.annotate(config, point, xytext=offset, textcoords="offset points", ha="center")
    best_published_map = max(column.map for column in TABLE_1.values())
    axes.axhline(best_published_map, color="tab:red", linestyle=":", label="the paper's best column")
    axes.set(xscale="log", xlabel="CPU minutes for all stages, on 9,963 images", ylabel="mAP on VOC 2007 test")
    ticks = (5, 10, 20, 50, 100)
    axes.set_xticks(ticks, map(str, ticks))
    axes.margins(0.08, 0.1)
    axes.legend(frameon=False)
    figure.savefig(DOCS_DIRECTORY / "accuracy.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
