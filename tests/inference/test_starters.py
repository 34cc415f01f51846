import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from drawing import save
from PIL import Image

import retifuse
from retifuse.images.pixels import to_grey, to_rgb
from retifuse.models.folder import STARTERS, STARTERS_FOLDER

PHOTO = np.asarray(Image.open(Path(__file__).parents[2] / "examples" / "fundus.jpg"))


@pytest.fixture(scope="module")
def starters():
    return retifuse.load()


def hazy(photo, sigma):
    return cv2.addWeighted(cv2.GaussianBlur(photo, (0, 0), sigma), 0.6, photo * 0 + 1, 50, 0)


@pytest.mark.parametrize("name", STARTERS)
def test_a_starter_is_small_and_states_its_terms(name):
    assert sum(path.stat().st_size for path in (STARTERS_FOLDER / name).iterdir()) < 25e6
    assert "## Terms" in (STARTERS_FOLDER / name / "README.md").read_text(encoding="utf-8")
    assert retifuse.info(name).provenance.terms


def test_a_healthy_eye_is_no_dr_at_any_size_and_either_way_round(starters):
    forms = [PHOTO, PHOTO[:, ::-1], cv2.resize(PHOTO, (600, 500), interpolation=cv2.INTER_AREA)]
    forms.append(np.pad(forms[-1], ((500, 500), (800, 800), (0, 0))))  # small in a black frame
    rows = starters.predict(forms)
    assert {(row.status, row.label, row.referable) for row in rows} == {("ok", "NO_DR", False)}
    assert "refer" not in {row.action for row in rows}


def test_an_eye_with_part_of_its_field_missing_is_never_cleared(starters):
    half = PHOTO.shape[1] // 2
    dark = np.hstack([PHOTO[:, :half] // 20, PHOTO[:, half:]])
    tiny = cv2.resize(PHOTO, (80, 80), interpolation=cv2.INTER_AREA)
    rows = starters.predict([dark, PHOTO[:, :half], PHOTO[:, half:], PHOTO[:half], tiny])
    assert "clear" not in {row.action for row in rows}


@pytest.mark.parametrize(
    ("centre", "radius", "is_good"),
    [(0.62, 0.36, False), (0.55, 0.29, False), (0.22, 0.21, False), (0.38, 0.37, True)],
    ids=["no disc", "the macula alone", "no macula", "both in view"],
)
def test_a_narrow_field_is_good_only_with_the_disc_and_the_macula(
    starters, centre, radius, is_good
):
    down, across = np.ogrid[0 : 1 : len(PHOTO) * 1j, 0 : 1 : PHOTO.shape[1] * 1j]
    field = PHOTO * (np.hypot(down - 0.48, across - centre) < radius)[..., np.newaxis]
    for row in starters.predict([field, field[:, ::-1]]):
        assert (row.quality >= 0.5) == is_good
        assert is_good or row.action != "clear"


def test_a_poor_photograph_is_never_a_confident_no_dr(starters):
    blurred = [cv2.GaussianBlur(PHOTO, (0, 0), sigma) for sigma in (14, 25, 50)]
    rows = starters.predict([*blurred, PHOTO // 25, hazy(PHOTO, 30)])
    assert "ok" not in {row.status for row in rows}
    assert (rows[2].status, rows[2].referable) == ("rejected", None)


def test_poor_photographs_among_a_sites_labels_do_not_make_such_pictures_ok(tmp_path):
    small = cv2.resize(PHOTO, (400, 400), interpolation=cv2.INTER_AREA)
    for at in range(12):
        turned = cv2.warpAffine(small, cv2.getRotationMatrix2D((200, 200), 30 * at, 1), (400, 400))
        save(tmp_path / "data" / "NO_DR" / f"{at}.png", hazy(turned, 30) if at < 3 else turned)
    fitted = retifuse.calibrate(tmp_path / "data", "fundus", tmp_path / "ours")
    assert fitted.predict(hazy(small, 30))[0].status != "ok"


@pytest.mark.parametrize("name", STARTERS)
def test_what_is_no_retina_of_its_kind_is_rejected(name):
    data = pytest.importorskip("skimage.data", reason="needs the dev extra")
    noise = np.random.default_rng(0).integers(256, size=(300, 400, 3), dtype=np.uint8)
    # None of these taught the gates.
    pictures = [data.page(), data.moon(), data.checkerboard(), data.colorwheel(), noise, noise * 0]
    forms = [form for one in pictures for form in (to_grey(one), to_rgb(one))]
    rows = retifuse.load(name).predict([*forms, to_grey(PHOTO)])
    assert {(row.status, row.label) for row in rows} == {("rejected", None)}


def test_your_own_run_comes_before_a_starter_of_its_name(oct_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "oct").mkdir()  # a folder of images, say
    assert retifuse.info("oct").provenance.recipe["name"] == "oct"
    shutil.copytree(oct_run / "model", tmp_path / "oct", dirs_exist_ok=True)
    assert retifuse.info("oct").provenance.recipe["name"] == "tiny"
    assert (
        retifuse.load().predictor.folders["oct"] == STARTERS_FOLDER / "oct"
    )  # it was not asked for
    (tmp_path / "oct" / "manifest.json").unlink()
    with pytest.raises(retifuse.RetifuseError, match="json is missing"):
        retifuse.load("oct")
