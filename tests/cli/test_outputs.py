"""The commands `predict`, `embed`, `score` and `table`, and the report."""

import csv
import io
import json
import shutil
from html.parser import HTMLParser
from pathlib import Path

import h5py
import numpy as np
import pytest
from helpers import build_tiny_arguments, read_results_json, run_vocfv, run_vocfv_in_subprocess, write_class_directories
from PIL import Image

import voc_fv
from voc_fv.config import load_config
from voc_fv.evaluation.formatting import format_interval
from voc_fv.evaluation.published import TABLE_2


@pytest.fixture
def trained_voc(voc):
    """The root of the data set, after a run on it in the directory `out`."""
    run_vocfv("run", *build_tiny_arguments(voc))
    return voc


class ParsedHtml(HTMLParser):
    """The tag names, the `src` and `href` values and the text of the HTML file at `path`."""

    def __init__(self, path):
        super().__init__()
        self.tags = []
        self.links = []
        self.text = ""
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_standalone_model_file_reproduces_eval_scores(trained_voc):
    with h5py.File("out/scores.h5") as file:
        expected = file["scores"][()]
    shutil.move("out/model.h5", "standalone.h5")
    shutil.rmtree("out")
    images = sorted(trained_voc.glob("JPEGImages/*"))[24:]

    records = json.loads(run_vocfv("predict", "standalone.h5", *images, "--json").stdout)
    np.testing.assert_allclose([list(record["scores"].values()) for record in records], expected, atol=1e-4)
    rows = list(
        csv.reader(io.StringIO(run_vocfv("predict", "standalone.h5", trained_voc / "JPEGImages", "--csv").stdout))
    )
    np.testing.assert_allclose(np.array([row[2:5] for row in rows[25:]], float), expected, atol=1e-4)
    assert run_vocfv("predict", "standalone.h5", images[1]).stdout.splitlines()[1].split()[1] == "down"

    model = voc_fv.load_model("standalone.h5")
    np.testing.assert_allclose(model.scores(images), expected, atol=1e-4)
    for name, reader in (("vectors.h5", h5py.File), ("vectors.npz", np.load)):
        run_vocfv("embed", "standalone.h5", *images, "-o", name)
        with reader(name) as file:
            assert np.array(file["ids"], str).tolist() == list(map(str, images))
            np.testing.assert_array_equal(file["vectors"], model.embed(images))
            np.testing.assert_allclose(file["vectors"] @ model.weights.T + model.biases, expected, atol=1e-4)


def test_predict_and_embed_reject_invalid_inputs_and_outputs(trained_voc):
    valid_image = trained_voc / "JPEGImages/000000.jpg"
    empty_image = Path("bad.jpg")
    empty_image.touch()
    assert (
        "bad.jpg: the file is empty"
        in run_vocfv("predict", "out", valid_image, empty_image, expect_failure=True).stderr
    )
    result = run_vocfv("predict", "out", valid_image, empty_image, "--skip-bad-images", "--json")
    assert len(json.loads(result.stdout)) == 1 and "skipped: 1" in result.stderr
    assert "A model is the model.h5" in run_vocfv("predict", "out/gmm.h5", valid_image, expect_failure=True).stderr
    assert "not an HDF5 file" in run_vocfv("predict", valid_image, valid_image, expect_failure=True).stderr
    assert "no images" in run_vocfv("predict", "out", "out", expect_failure=True).stderr
    assert (
        "did not write it" in run_vocfv("embed", "out", valid_image, "-o", "out/model.h5", expect_failure=True).stderr
    )
    np.savez("user.npz", values=[1])
    assert "did not write it" in run_vocfv("embed", "out", valid_image, "-o", "user.npz", expect_failure=True).stderr
    Image.new("L", (50, 50)).save("blank.png")
    assert "blank.png: too small or flat" in run_vocfv("predict", "out", "blank.png").stderr


def test_class_and_file_names_are_escaped_in_outputs():
    names = {"across": "<b>x", "down": "=1+1", "slanted": "../x"}
    write_class_directories(Path("photos"))
    rows = []
    for path in sorted(Path().glob("photos/*/*")):
        new_path = path.rename(f"=<u>{path.parent.name}{path.name}")
        rows.append(f"{new_path},{names[path.parent.name]}")
    Path("labels.csv").write_text("\n".join(["path,label", *rows]))
    run_vocfv("run", *build_tiny_arguments("labels.csv"))

    page = ParsedHtml("out/report.html")
    assert "u" not in page.tags and all(name in page.text for name in [*names.values(), "=<u>down"])
    expected = {f"comp1_cls_test_{name}.txt" for name in ("%3Cb%3Ex", "=1+1", "..%2Fx")}
    assert {path.name for path in Path("out/results").iterdir()} == expected
    assert (
        json.loads(run_vocfv("score", "out/results", "--data", "labels.csv", "--json").stdout)["ap"]
        == read_results_json()["ap"]
    )
    header, row = csv.reader(io.StringIO(run_vocfv("predict", "out", "=<u>down0.png", "--csv").stdout))
    assert header[2:5] == ["../x", "<b>x", "'=1+1"] and row[:2] == ["'=<u>down0.png", "'=1+1"]


def test_report_is_complete_and_self_contained(trained_voc):
    page = ParsedHtml("out/report.html")
    assert all(link.startswith(("data:", "#")) for link in page.links) and "script" not in page.tags
    assert page.tags.count("polyline") == 5 and page.tags.count("img") >= 9
    assert all(
        text in page.text for text in (f"{read_results_json()['map']:.3f}", "Top hits", "EM convergence", "encode test")
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [("nobody 1.0", "has no image 'nobody'"), ("000024 0.5", "scored twice"), ("000024 high", "followed by a number")],
)
def test_score_rejects_invalid_line(trained_voc, line, message):
    with Path("out/results/comp1_cls_test_down.txt").open("a") as file:
        file.write(line)
    error = run_vocfv("score", "out/results", "--data", trained_voc, expect_failure=True).stderr
    assert "comp1_cls_test_down.txt, line 13" in error and message in error


def test_score_ranks_unscored_images_last(trained_voc):
    Path("out/results/comp1_cls_test_down.txt").write_text("")
    assert "has no scores" in run_vocfv("score", "out/results", "--data", trained_voc, expect_failure=True).stderr
    Path("out/results/comp1_cls_test_down.txt").write_text("000026 -5\n")
    file_results = json.loads(
        run_vocfv("score", "out/results", "--data", trained_voc, "--metric", "area", "--json").stdout
    )
    assert file_results["ap"]["down"] == pytest.approx((1 / 2 + 1 / 2 + 3 / 7 + 4 / 10) / 4)


def read_table_1():
    """Return the cells of each row of `vocfv table 1`, by the row's heading."""
    return {row[0]: row[1:] for row in csv.reader(io.StringIO(run_vocfv("table", "1", "--format", "csv").stdout))}


def test_tables_show_only_completed_runs(voc):
    assert "no finished run" in run_vocfv("table", "1").stderr
    run_vocfv("run", *build_tiny_arguments(voc, work_directory="work/exp2"))
    measured = f"{read_results_json('work/exp2')['map']:.3f}"
    rows = read_table_1()
    assert rows["mAP, measured"] == ["not run"] * 6 + [measured]
    assert rows["95% interval"] == [""] * 6 + [format_interval(read_results_json("work/exp2")["map_interval"])]
    assert (rows["mAP, published"][-1], rows["Codebook size"][-1]) == ("0.588", "6")
    markdown, latex = (
        run_vocfv("table", "2", "--format", output_format).stdout for output_format in ("markdown", "latex")
    )
    assert f"| mAP | 0.588 | {measured}* | 0.583 | not run |" in markdown and "sofa & - & -" in latex
    assert all("vocabulary.size = 6" in text and "12 test images" in text for text in (markdown, latex))


def test_table_flags_runs_that_differ_from_shipped_config_or_full_voc():
    def get_last_table_line(*settings, classes=TABLE_2):
        config = load_config("ifk-sp", settings)
        fake_results = {
            "map": 0.5,
            "ap": dict.fromkeys(classes, 0.5),
            "metric": "voc07",
            "split": "test",
            "images": 4952,
        }
        fake_results |= {"training_images": 5011, "vocabulary_size": 256, "dimension": config.vector_dim}
        Path("work/ifk-sp/results.json").write_text(json.dumps(fake_results | {"settings": config.model_dump()}))
        return run_vocfv("table", "1").stdout.splitlines()[-1]

    Path("work/ifk-sp").mkdir(parents=True)
    assert "*" not in get_last_table_line()
    setting_cells = [read_table_1()[row][3] for row in ("Fine sampling", "Descriptor", "Spatial pooling", "Dimension")]
    assert setting_cells == ["no", "SIFT", "yes", "328k"]
    assert get_last_table_line("pca=null") == "* ifk-sp: pca = null"
    assert get_last_table_line(classes=["person"]) == "* ifk-sp: not the 20 VOC classes"


def test_scenes_table_shows_completed_runs_and_dataset_size():
    run_vocfv("run", *build_tiny_arguments(write_class_directories(Path("photos")), work_directory="work/dmm-fv"))
    run_results = read_results_json("work/dmm-fv")
    lines = run_vocfv("table", "scenes").stdout.splitlines()
    assert lines[4].split()[:5] == ["Dirichlet", "FV", "dmm-fv", "149", f"{run_results['mean_class_accuracy']:.3f}*"]
    counts = f"3 classes, {24 - run_results['images']} training and {run_results['images']} test images"
    assert "not run" in lines[5] and lines[6].endswith(counts)


def test_exit_prints_nothing_to_stderr_after_importing_triton():
    pytest.importorskip("triton")
    assert run_vocfv_in_subprocess("import triton", "run", "--help").stderr == ""
