"""The page in Chromium, used as a grader would."""

import io
import re

import numpy as np
import pytest
from device_files import TOMOGRAPHY, dicom, item, write_dicom, write_e2e, write_series, write_vol
from drawing import bscan, fundus, save
from PIL import Image
from servers import program, wait_for
from stations import parse_csv, png

import retifuse

browsing = pytest.importorskip("playwright.sync_api", reason="needs the dev extra")
expect = browsing.expect
expect.set_options(timeout=60_000)
MARKUP = "=<img src=x onerror=alert(1)>&amp;,'.png"
DESKTOP = (1280, 720)


@pytest.fixture(scope="module")
def browser():
    with browsing.sync_playwright() as driver:
        launched = driver.chromium.launch(executable_path=program("chromium"))
        yield launched
        launched.close()


@pytest.fixture
def visit(browser, station):
    """Opens the page as another browser would, with nothing stored but the reader's name."""
    pages, trouble = [], []

    def open_page(size=DESKTOP, reader="Grader 1", address=None):
        viewport = dict(zip(("width", "height"), size, strict=True))
        context = browser.new_context(viewport=viewport, has_touch=size != DESKTOP)
        pages.append(page := context.new_page())
        page.set_default_timeout(60_000)
        page.on("pageerror", lambda error: trouble.append(error))
        own = (station.address, "data:", "blob:")
        page.on("request", lambda sent: sent.url.startswith(own) or trouble.append(sent))
        if reader:
            page.add_init_script(f"localStorage.reader = {reader!r}")
        page.goto(address or station.link)
        return page

    yield open_page
    for page in pages:
        page.context.close()
    assert not trouble


def opened(page, name, state="shown"):
    expect(page.locator("#name")).to_have_text(name)
    expect(page.locator("#case")).to_have_attribute("aria-busy", "false")
    expect(page.locator("#stage")).to_have_attribute("data-state", state)
    return page


def reviewed(page, title):
    expect(page.locator("#verdict")).to_contain_text(re.compile(f"^{re.escape(title)}.*Read by"))


def drop(page, *paths):
    """As the system drops files and folders on a window."""
    expect(page.locator("#state-filter button")).to_have_count(3)
    data = {"items": [], "files": [str(path) for path in paths], "dragOperationsMask": 1}
    session = page.context.new_cdp_session(page)
    for kind in ("dragEnter", "dragOver", "drop"):
        session.send("Input.dispatchDragEvent", {"type": kind, "x": 100, "y": 150, "data": data})


def downloaded(page, button):
    page.get_by_role("button", name="Downloads").click()
    with page.expect_download() as download:
        page.get_by_role("button", name=button).click()
    page.keyboard.press("Escape")
    return parse_csv(download.value.path().read_bytes())


def seen(page, selector="#stage"):
    """The pixels on the screen."""
    content = page.screenshot(clip=page.locator(selector).bounding_box())
    return np.asarray(Image.open(io.BytesIO(content)).convert("RGB"), int)


def labels(station, case):
    return [next(iter(one["labels"].values())) for one in station.case(case)["readings"]]


def test_from_a_drop_to_a_referral_list_that_outlasts_the_browser(visit, station, tmp_path):
    save(tmp_path / "day" / "7_left.png", fundus(1))
    save(tmp_path / "day" / "deeper" / "7_right.png", fundus(2, 2))
    save(tmp_path / "day" / "copy" / "7_left.png", fundus(1))
    (tmp_path / "day" / "broken.png").write_text("no picture")
    page = visit(reader="")
    expect(page.locator("#empty")).to_contain_text(str(station.folder))
    drop(page, tmp_path / "day", save(tmp_path / MARKUP, bscan(3, "CNV")))
    expect(page.locator("#intake-summary")).to_have_text("Files: 4 added, 1 added before")
    expect(page.locator("#worklist b")).to_have_text(
        ["CNV", "Moderate NPDR", "No DR", "Unreadable"]
    )
    page.locator("#worklist button").first.click()
    assert opened(page, MARKUP).locator("img").count() == 0
    page.keyboard.press("c")
    page.get_by_label("Your name").fill("<b>Grader 1")
    page.keyboard.press("Enter")
    reviewed(page, "CNV")
    page.reload()
    reviewed(opened(page, MARKUP), "CNV")

    station.restart()
    other = opened(visit(), "day/deeper/7_right.png")
    expect(other.locator("#siblings b")).to_have_text(["Moderate NPDR", "No DR"])
    rows = downloaded(other, "Referral list")
    assert [(row["file"], row["reader"]) for row in rows] == [
        (f"'{MARKUP}", "<b>Grader 1"),
        ("day/deeper/7_right.png", ""),
    ]
    other.get_by_role("button", name="1 Reviewed").click()
    expect(other.locator("#worklist b")).to_have_text(["CNV"])
    other.get_by_role("button", name="4 All").click()
    other.get_by_label("Search").fill("broken")
    expect(other.locator("#worklist b")).to_have_text(["Unreadable"])


def test_after_a_correction_j_and_c_confirm_the_next_case_and_change_no_other(visit, station):
    first, second = station.add("a.png", bscan(1, "DME")), station.add("b.png", bscan(2))
    page = opened(visit(), "a.png")
    page.get_by_label("Grade as").focus()  # a list box takes no letter as a choice
    page.keyboard.type("1cf")
    reviewed(page, "Drusen")
    expect(page.get_by_label("Grade as").locator(":checked")).to_have_text("OCT")
    page.keyboard.type("cj")
    opened(page, "b.png").keyboard.press("c")
    reviewed(page, "Normal")
    assert (labels(station, first), labels(station, second)) == (["DRUSEN"], ["NORMAL"])
    page.keyboard.press("k")
    opened(page, "a.png").keyboard.press("z")
    expect(page.locator("#verdict")).to_contain_text("Macular oedemaReferThe model's answer")
    assert labels(station, first) == []


def test_no_dr_corrected_to_pdr_is_referred_everywhere(visit, station):
    station.add("a.png", fundus(1, 2))
    case = station.add("b.png", fundus(2))
    page = opened(visit(), "a.png")
    page.keyboard.press("ArrowDown")
    opened(page, "b.png").keyboard.type("4qn")  # faster than the server answers
    page.keyboard.type("check 2\n")
    reviewed(page, "Proliferative DR + Macular oedema")
    expect(page.locator("#history li")).to_have_count(3)
    expect(page.locator("#verdict")).to_have_class("refer")
    expect(page.locator("#worklist .path")).to_have_text(["b.png", "a.png"])
    expect(page.locator("#worklist button")).to_have_class(["refer", "refer"])
    row = downloaded(page, "All results")[0]
    cells = [row[name] for name in ("label", "action", "referable", "dme", "note")]
    assert (cells, labels(station, case)) == (
        ["PDR", "refer", "true", "true", "check 2"],
        3 * ["PDR"],
    )
    assert downloaded(page, "Labels of photographs")[0]["label"] == "PDR"


def test_next_is_the_most_urgent_unreviewed_case_while_files_arrive(visit, station):
    station.add("open.png", fundus(1, 1))
    station.add("healthy.png", fundus(2))
    page = opened(visit(), "open.png")
    station.add("moderate.png", fundus(3, 2))
    station.add("pdr.png", fundus(4, 4))
    expect(page.locator("#worklist button")).to_have_count(4)
    opened(page, "open.png").keyboard.type("cj")
    opened(page, "pdr.png").keyboard.type("j")  # skipped
    opened(page, "moderate.png").keyboard.type("cj")
    opened(page, "healthy.png").keyboard.type("cj")
    expect(page.locator("#alerts")).to_contain_text("Only cases that you skipped are left")
    opened(page, "healthy.png").keyboard.type("j")
    opened(page, "pdr.png")


def test_a_12_megapixel_photograph_is_shown_down_to_its_pixels(visit, station):
    photo = fundus(1, 2, size=(4240, 2832))
    photo[1316:1516, 2020:2220:2], photo[1316:1516, 2021:2220:2] = (200, 60, 0), (20, 10, 0)
    station.add("large.png", photo)
    page = opened(visit(), "large.png")
    page.keyboard.press("p")
    expect(page.locator("#zoom")).to_have_text("100 %")

    def stripes():
        pixels = seen(page)
        row, column = np.array(pixels.shape[:2]) // 2
        return {tuple(pixel) for pixel in pixels[row, column - 20 : column + 20]}

    assert stripes() == {(200, 60, 0), (20, 10, 0)}
    for key, note in (("l", "Hard exudates"), ("h", "Coloured"), ("h", re.compile("^$"))):
        page.keyboard.press(key)
        expect(page.locator("#layer-note")).to_contain_text(note)
        expect(page.locator("#zoom")).to_have_text("100 %")
    page.keyboard.press("g")
    assert [len(set(pixel)) for pixel in stripes()] == [1, 1]
    page.mouse.move(600, 300)
    page.mouse.down()
    page.mouse.move(900, 300)
    page.mouse.up()
    assert np.ptp(list(stripes())) < 20  # they have moved aside


def test_a_circle_scan_shows_no_other_eyes_picture(visit, station, tmp_path):
    pytest.importorskip("eyepy", reason="needs the devices extra")
    series = [(b"R", [bscan(1)]), (b"L", [bscan(2, "CNV")])]
    content = bytearray(write_e2e(tmp_path / "a.e2e", series).read_bytes())
    pattern = content.index(np.array([192, 1, 0, 1], "<u4").tobytes()) + 12
    content[pattern] = 2
    station.add("a.e2e", bytes(content))
    page = opened(visit(), "a.e2e")
    expect(page.locator("#who")).to_contain_text("Left eye")
    assert seen(page).mean() > 20
    page.keyboard.press("o")
    expect(page.locator("#notes")).to_contain_text("circle scan")
    assert seen(opened(page, "a.e2e", "missing")).mean() < 1
    page.keyboard.type("0u")
    reviewed(page, "Ungradable")
    expect(page.locator("#history li")).to_have_count(1)


@pytest.mark.parametrize("count", [97, 512])
def test_each_mark_of_a_volume_leads_to_its_slice(visit, station, tmp_path, count):
    findings = {5: "DME", 60: "CNV", count: "DRUSEN"}
    scans = {label: bscan(1, label, (96, 80)) for label in ("NORMAL", *findings.values())}
    frames = np.stack([scans[findings.get(1 + at, "NORMAL")] for at in range(count)])
    station.add("v", write_dicom(tmp_path / "v", dicom(frames, TOMOGRAPHY)))
    page = opened(visit(), "v")
    answer, marks = page.locator("#slice-answer"), page.locator("#marks")
    expect(answer).to_contain_text(f"Slice 60 of {count}: CNV")
    strip = seen(page, "#marks")
    line = strip[len(strip) // 2]
    coloured = np.flatnonzero(np.ptp(line, axis=1) > 90)
    runs = np.split(coloured, np.flatnonzero(np.diff(coloured) > 1) + 1)
    centres = [int(run[len(run) // 2]) for run in runs]
    assert len({tuple(line[x] // 64) for x in centres}) == 3
    for x, number in zip(centres, findings, strict=True):
        marks.click(position={"x": x, "y": len(strip) - 2})
        expect(answer).to_contain_text(f"Slice {number} of")
    for step, number in (
        (lambda: page.keyboard.press("Shift+ArrowLeft"), 60),
        (lambda: page.keyboard.press("ArrowRight"), 61),
        (lambda: page.locator("#stage").hover() or page.mouse.wheel(0, 100), 62),
        (page.get_by_label("Previous slice").click, 61),
        (lambda: page.keyboard.press("Home"), 1),
        (page.get_by_label("Next finding").click, 5),
    ):
        step()
        expect(answer).to_contain_text(f"Slice {number} of")


def test_a_dropped_series_is_one_volume_that_is_cleared_only_at_its_end(visit, station, tmp_path):
    paths = write_series(tmp_path / "in", [bscan(seed) for seed in range(4)])
    page, held = visit(), []
    page.route("**/complete", lambda route: held.append(route))
    drop(page, tmp_path / "in")
    expect(page.locator("#slice-answer")).to_contain_text("of 4")
    expect(page.locator("#verdict")).to_have_class("review")
    wait_for(lambda: page.wait_for_timeout(20) or held)
    held[0].continue_()
    expect(page.locator("#verdict")).to_have_class("clear")
    opened(page, f"in/{paths[0].name}").keyboard.press("c")
    reviewed(page, "Normal")

    late = write_series(tmp_path / "late", [bscan(seed, "DME") for seed in (4, 5)], start=5)
    station.api.post("/files", files=[("files", (one.name, one.read_bytes())) for one in late])
    expect(page.locator("#slice-answer")).to_contain_text("of 6: Macular oedema")
    expect(page.locator("#verdict")).to_have_class("refer")
    expect(page.locator("#notes")).to_contain_text("That reading no longer counts")
    expect(page.locator("#worklist button")).to_have_count(1)


def test_a_series_with_a_failed_upload_is_not_cleared_before_the_retry(visit, station, tmp_path):
    paths = write_series(tmp_path, [bscan(seed) for seed in range(3)])
    page = visit()
    page.route("**/files?*", lambda route: route.fulfill(status=500), times=1)
    with page.expect_response("**/complete"):
        page.locator("#files").set_input_files(paths)
    assert station.worklist()["counts"]["review"] == 1
    page.get_by_role("button", name="Try again").click()
    expect(page.locator("#slice-answer")).to_contain_text("of 3")
    expect(page.locator("#verdict")).to_have_class("clear")


def test_oct_is_drawn_at_its_true_aspect(visit, station, tmp_path):
    pytest.importorskip("eyepy", reason="needs the devices extra")
    station.add("a.vol", write_vol(tmp_path / "a.vol", [bscan(1)]))
    page = opened(visit(), "a.vol")
    for expected in (160 * 0.0039 / (192 * 0.0114), 160 / 192):
        lit = seen(page).max(axis=2) > 5
        assert lit.any(axis=1).sum() / lit.any(axis=0).sum() == pytest.approx(expected, abs=0.01)
        page.keyboard.press("a")


def test_while_the_server_is_away_the_page_says_so_and_then_goes_on(visit, station, tmp_path):
    case = station.add("a.png", fundus(1))
    page = opened(visit(), "a.png")
    station.stop()
    page.keyboard.press("3")
    page.locator("#files").set_input_files(save(tmp_path / "b.png", fundus(2)))
    for words in ("The server does not answer", "not saved yet"):
        expect(page.get_by_text(words)).to_be_in_viewport(ratio=1)
    station.start()
    reviewed(page, "Severe NPDR")
    expect(page.locator("#intake-summary")).to_have_text("Files: 1 added")
    expect(page.locator("#alerts")).to_be_empty()
    assert labels(station, case) == ["SEVERE"]


@pytest.mark.parametrize("status", [502, 503])
def test_a_moved_file_or_a_refusal_holds_up_no_other(visit, station, tmp_path, status):
    paths = [save(tmp_path / f"{seed}.png", fundus(seed)) for seed in range(5)]
    page, held = visit(), []
    page.route("**/intake", lambda route: held.append(route))
    page.route("**/files?*", lambda route: route.fulfill(status=status, body="<h1>Bad gateway"))
    page.locator("#files").set_input_files(paths)
    wait_for(lambda: page.wait_for_timeout(20) or held)
    paths[0].rename(tmp_path / "elsewhere.png")
    held[0].continue_()
    for words in (f"error {status}", "0.png was not added. It cannot be read, or was moved"):
        expect(page.get_by_text(words)).to_be_in_viewport(ratio=1)
    page.unroute("**/files?*")
    expect(page.locator("#intake-summary")).to_have_text("Files: 4 added, 1 failed")
    expect(page.locator("#alerts p")).to_have_count(1)


def test_a_failed_heat_map_leaves_the_picture_and_without_one_nothing_is_confirmed(visit, station):
    station.add("a.png", fundus(1, 4))
    second = station.add("b.png", fundus(2))
    held = []
    page = visit()
    page.route("**/heatmap", lambda route: route.fulfill(status=500))
    page.route(f"**/cases/{second}/frames/0/picture", lambda route: held.append(route))
    page.reload()
    before = seen(opened(page, "a.png"))
    page.keyboard.press("h")
    expect(page.locator("#layer-note")).to_contain_text("The heat map could not be loaded")
    assert np.array_equal(seen(page)[:-60], before[:-60])
    expect(page.locator("#confirm")).to_be_enabled()
    page.keyboard.type("jc")
    opened(page, "b.png", "loading").keyboard.type("c0u")
    wait_for(lambda: page.wait_for_timeout(20) or held)
    held[-1].fulfill(status=500)
    opened(page, "b.png", "missing").keyboard.type("c0")
    expect(page.locator("#confirm")).to_be_disabled()
    assert seen(page).mean() < 2
    assert station.worklist()["counts"]["reviewed"] == 0


def test_overlays_and_documents_in_a_folder_are_passed_over(visit, fundus_stub, tmp_path):
    photo = save(tmp_path / "day" / "a.png", fundus(1, 2))
    retifuse.load(fundus_stub).predict(photo, heatmaps=photo.parent, lesions=photo.parent)
    (photo.parent / "letter.docx").write_bytes(b"PK\3\4")
    drop(page := visit(), photo.parent)
    expect(page.locator("#intake-summary")).to_have_text("Files: 1 added, 4 skipped")
    expect(page.locator("#worklist .path")).to_have_text(["day/a.png"])
    page.locator("#intake-summary").click()
    expect(page.locator("#intake-details")).to_contain_text("day/letter.docx")


def test_a_refused_dicom_and_a_red_free_photograph_are_shown_and_read(visit, station, tmp_path):
    laser = dicom(fundus(1), AcquisitionDeviceTypeCodeSequence=[item(CodeValue="392001008")])
    cases = {
        "laser": station.add("laser", write_dicom(tmp_path / "a", laser)),
        "grey.dcm": station.add("grey.dcm", write_dicom(tmp_path / "b", dicom(fundus(2)[..., 1]))),
        "grey.png": station.add("grey.png", fundus(3)[..., 1]),  # it may be taken for a B-scan
    }
    page = visit()
    for name, case in cases.items():
        page.locator(f"#worklist [name='{case}']").click()
        assert seen(opened(page, name)).mean() > 20
        page.get_by_label("Grade as").select_option(label="Fundus")
        page.get_by_role("button", name="Severe NPDR").last.click()
        reviewed(page, "Severe NPDR")
    assert [row["modality"] for row in station.table("referrals")] == 3 * ["fundus"]


@pytest.mark.parametrize("size", [DESKTOP, (768, 1024), (1024, 700), (375, 667), (800, 375)])
def test_the_name_the_picture_and_the_reading_fit_one_screen(visit, station, size):
    folders = 6 * "a-very-long-folder-name/"
    station.add(f"{folders}7_left.png", fundus(1, 4))
    station.add(f"{folders}7_right.png", fundus(2))
    page = opened(visit(size), f"{folders}7_left.png")
    press = "click" if size == DESKTOP else "tap"
    controls = page.locator("#reading button, #tools button:visible, #picture, #answer").all()
    for part in (*controls, page.locator("#name").get_by_text("7_left.png")):
        expect(part).to_be_in_viewport(ratio=0.99)
    assert page.locator("#stage").bounding_box()["height"] > 0.3 * size[1]
    if size != DESKTOP:
        assert (
            min(one.bounding_box()["height"] for one in page.locator("#reading button").all()) >= 42
        )
        page.locator("#toggle-list").tap()
    name = page.locator("#worklist").get_by_text("7_right.png")
    expect(name).to_be_in_viewport(ratio=0.99)
    getattr(name, press)()
    getattr(opened(page, f"{folders}7_right.png").locator("#confirm"), press)()
    reviewed(page, "No DR")


def test_two_fingers_zoom(visit, station):
    station.add("a.png", fundus(1))
    page = opened(visit((375, 667)), "a.png")
    before, session = (
        int(page.locator("#zoom").text_content()[:-2]),
        page.context.new_cdp_session(page),
    )
    for kind, reach in (("touchStart", 30), ("touchMove", 90)):
        points = [{"x": 180 + side * reach, "y": 200, "id": 1 + side} for side in (-1, 1)]
        session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    wait_for(lambda: abs(int(page.locator("#zoom").text_content()[:-2]) - 3 * before) < 4)


def test_cases_are_deleted_singly_or_together_after_a_question(visit, station):
    for seed, name in enumerate(("a.png", "b.png", "c.png")):
        station.add(name, fundus(seed + 1, 4 * (name == "a.png")))
    page = opened(visit(), "a.png")
    for answer in ("Cancel", "Delete"):
        page.get_by_role("button", name="Delete this case").click()
        assert len(station.api.get("/cases").json()) == 3
        page.get_by_role("button", name=answer, exact=True).click()
    expect(page.locator("#worklist button")).to_have_count(2)
    page.get_by_role("button", name="Workspace").click()
    expect(page.locator("#workspace")).to_contain_text(str(station.folder))
    page.get_by_role("button", name="Delete 2 cases: To review").click()
    station.add("late.png", fundus(7))
    page.get_by_role("button", name="Delete", exact=True).click()
    expect(page.locator("#worklist .path")).to_have_text(["late.png"])
    opened(page, "late.png")
    assert [path.read_bytes() for path in station.folder.glob("images/*")] == [png(fundus(7))]


def test_another_readers_work_is_shown_and_not_overwritten(visit, station):
    case = station.add("a.png", fundus(1))
    page = opened(visit(), "a.png")
    station.read(case, "PDR")
    page.keyboard.press("c")
    expect(page.locator("#alerts")).to_contain_text("Not saved. Grader 2 has meanwhile read")
    reviewed(page, "Proliferative DR")
    assert labels(station, case) == ["PDR"]


@pytest.mark.parametrize("place", ["this tab", "another tab", "the dialog"])
def test_the_address_of_a_restarted_server_saves_a_waiting_reading(visit, station, place):
    case = station.add("a.png", fundus(1))
    page = opened(visit(), "a.png")
    assert "token" not in page.url
    station.stop()
    page.keyboard.press("3")
    station.start(token="another")
    expect(page.get_by_label("needs its token")).to_be_visible()
    if place == "the dialog":
        page.keyboard.type(f"{station.link}\n")
    else:
        (page if place == "this tab" else page.context.new_page()).goto(station.link)
    reviewed(page, "Severe NPDR")
    assert (labels(station, case), "token" in page.url) == (["SEVERE"], False)


def test_with_a_token_it_asks_once_and_shows_the_cards_with_their_limits_first(visit, station):
    station.add("a.png", fundus(1))
    station.restart(token="open sesame", is_api_open=False)
    page = visit(address=station.address)
    page.get_by_label("needs its token").fill("open sesame")
    page.keyboard.press("Enter")
    opened(page, "a.png").reload()
    opened(page, "a.png").get_by_role("button", name="Models").click()
    expect(page.locator("#cards .flag strong")).to_have_text("only drawings")
    text = page.locator("#cards").inner_text()
    assert text.index("only drawings") < text.index("<script>alert(1)") < text.index("Kappa")
