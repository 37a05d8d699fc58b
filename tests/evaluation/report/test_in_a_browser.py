"""The layout and interactions of the report in Chromium or Chrome. Skipped unless one of them is on the PATH."""

import shutil
from pathlib import Path

import pytest
from helpers.evaluation_outputs import create_synthetic_evaluation

from voc_fv.evaluation.report.page import render_report

BROWSER_COMMANDS = ("chromium", "chromium-browser", "google-chrome")
CLASSES = ["<script>alert(1)</script>", '"><img src=x>', "a_long_name_" * 8, "猫", *"abcdefghijklmnop"]


@pytest.fixture(scope="module")
def browser():
    """A Playwright browser, launched from the first of `BROWSER_COMMANDS` that is installed."""
    executable_paths = [path for command in BROWSER_COMMANDS if (path := shutil.which(command))]
    if not executable_paths:
        pytest.skip("neither Chromium nor Chrome is on the PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable_paths[0])


@pytest.mark.parametrize(("width", "height"), [(1280, 720), (360, 740)])
def test_report_fits_the_viewport_and_a_thumbnail_opens_its_dialog(browser, width, height):
    evaluation = create_synthetic_evaluation(CLASSES)
    report_path = Path("report.html").absolute()
    report_path.write_text(render_report(evaluation, worker_count=1), encoding="utf-8")
    page = browser.new_page(viewport={"width": width, "height": height}, offline=True)
    requested_urls = []
    console_messages = []
    page.on("request", lambda request: requested_urls.append(request.url))
    page.on("console", lambda message: console_messages.append(message.text))
    page.goto(report_path.as_uri())

    assert page.evaluate("document.documentElement.scrollWidth") <= width
    for key in ("map", "precision", "recall", "f1"):
        assert f"{evaluation.results[key]:.3f}" in page.locator(f"#{key}").inner_text()
    first_row = page.locator("#weakest tbody tr").first
    assert first_row.bounding_box()["y"] + first_row.bounding_box()["height"] < height
    min_f1 = min(class_metrics["f1"] for class_metrics in evaluation.results["by_class"].values())
    assert f"{min_f1:.3f}" in first_row.inner_text()
    assert set(CLASSES) == set(page.locator("#classes bdi").all_inner_texts())

    thumbnail = page.locator("#suspects .tile").first
    dialog = page.locator(".enlarged:visible")
    thumbnail.click()
    image = dialog.locator("img")
    assert image.evaluate("image => image.decode().then(() => image.naturalWidth)") == 320
    assert 1.5 * thumbnail.bounding_box()["width"] < image.bounding_box()["width"] < width
    image_path, _, true_label, predicted_label = dialog.locator("dd").all_inner_texts()
    assert Path(image_path) == evaluation.dataset.train.paths[0].absolute()
    assert true_label.strip() == CLASSES[1]
    assert predicted_label.strip() == CLASSES[0]
    page.keyboard.press("Escape")
    assert not dialog.count()
    thumbnail.click()
    dialog.get_by_label("Close").click()
    assert not dialog.count()

    assert not console_messages
    assert [url for url in requested_urls if not url.startswith("data:")] == [report_path.as_uri()]
