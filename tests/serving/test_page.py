import csv

import numpy as np
import pytest
from device_files import TOMOGRAPHY, dicom, write_dicom
from drawing import bscan, save
from servers import program

import retifuse

browsing = pytest.importorskip("playwright.sync_api", reason="needs the dev extra")
expect = browsing.expect
expect.set_options(timeout=30_000)
MARKUP = "=<img src=x onerror=alert(1)>&amp;,'.png"


@pytest.fixture
def page(address):
    with browsing.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=program("chromium"))
        page, trouble = browser.new_page(), []
        page.on("pageerror", trouble.append)
        page.on(
            "request",
            lambda sent: sent.url.startswith((address, "data:", "blob:")) or trouble.append(sent),
        )
        page.goto(address)
        yield page
        browser.close()
    assert not trouble


def drop(page, *paths):
    """As the system drops files and folders on a window."""
    data = {"items": [], "files": [str(path) for path in paths], "dragOperationsMask": 1}
    session = page.context.new_cdp_session(page)
    for kind in ("dragEnter", "dragOver", "drop"):
        session.send("Input.dispatchDragEvent", {"type": kind, "x": 100, "y": 150, "data": data})


def downloaded(page, button, path):
    with page.expect_download() as download:
        page.get_by_role("button", name=button).click()
    download.value.save_as(path)
    with path.open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def test_from_a_drop_to_a_table_that_evaluate_takes(page, oct_stub, tmp_path):
    save(tmp_path / "day" / "healthy.png", bscan(9001))
    save(tmp_path / "day" / "deeper" / "drusen.png", bscan(9002, "DRUSEN"))
    (tmp_path / "day" / "broken.png").write_text("no picture")
    (tmp_path / "day" / "notes.txt").touch()
    drop(page, tmp_path / "day", save(tmp_path / MARKUP, bscan(9003, "CNV")))
    expect(page.locator("#summary")).to_have_text("4 of 4 files done; 1 other files passed over.")
    expect(page.locator("#worklist b")).to_have_text(["CNV", "Unreadable", "DRUSEN", "NORMAL"])
    expect(page.locator("#name")).to_have_text(MARKUP)
    assert page.locator("img").count() == 1

    expect(page.locator("#picture")).to_be_visible()
    plain = page.locator("#picture").get_attribute("src")
    page.keyboard.press("h")
    expect(page.locator("#picture-note")).to_contain_text("evidence for CNV")
    assert page.locator("#picture").get_attribute("src") != plain
    page.keyboard.type("cjjj")
    page.get_by_label("or correct to").select_option("DME")

    with page.expect_event("dialog") as warning:
        page.once("dialog", lambda dialog: dialog.dismiss())
        page.evaluate("setTimeout(() => location.reload())")
    assert warning.value.type == "beforeunload"
    results = downloaded(page, "Download results", tmp_path / "results.csv")
    assert [row["file"] for row in results[:2]] == [f"'{MARKUP}", "day/broken.png"]
    downloaded(page, "Download reviewed labels", tmp_path / "reviewed.csv")
    result = retifuse.evaluate(tmp_path / "reviewed.csv", oct_stub)
    assert (result.truth, result.metrics["accuracy"]) == (["CNV", "DME"], 0.5)


def test_a_volume_opens_on_a_finding_and_has_a_slider(page, tmp_path):
    frames = np.stack([bscan(9001), bscan(9002, "DME"), bscan(9003, "DME"), bscan(4)])
    page.locator("#files").set_input_files(write_dicom(tmp_path / "v", dicom(frames, TOMOGRAPHY)))
    expect(page.locator("#slice-answer")).to_contain_text("of 4: DME")
    expect(page.locator("#marks span")).to_have_class(["fine", "urgent", "urgent", "fine"])
    page.get_by_role("slider").press("End")
    expect(page.locator("#slice-answer")).to_have_text("Slice 4 of 4: NORMAL")
    page.get_by_role("button", name="About the models").click()
    expect(page.locator("#cards")).to_contain_text("CNV, DME, DRUSEN, NORMAL")
