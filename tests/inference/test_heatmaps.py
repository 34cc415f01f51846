import csv
import io
from pathlib import Path

import cv2
import numpy as np
import pytest
from device_files import TOMOGRAPHY, dicom, write_dicom
from drawing import bscan, fundus, save
from PIL import Image

import retifuse
from retifuse.images.preprocess import Preprocessing, prepare_picture
from retifuse.inference import predictor
from retifuse.inference.lesions import outlined
from retifuse.inference.overlays import explain
from retifuse.models.runtime import Runtime
from retifuse.presets import OCT_CLASSES, binary_task


def test_the_map_lies_on_the_lesion(oct_model):
    scan, healthy = bscan(77, "CNV"), bscan(77)
    lesion = cv2.dilate((cv2.absdiff(scan, healthy) > 40).astype(np.uint8), np.ones((15, 15))) > 0
    values = explain(oct_model, scan, "CNV").values
    assert values[lesion].mean() > 3 * values[~lesion].mean()


@pytest.mark.parametrize("modality", ["oct", "fundus"])
def test_a_mark_in_the_networks_input_goes_back_to_its_place(modality):
    if modality == "oct":
        tilt = np.array([[1, 0, 0], [0.25, 1, -30]])
        picture, place = cv2.warpAffine(bscan(size=(400, 300)), tilt, (400, 300)), (310, 200)
    else:
        picture, place = np.pad(fundus(), ((10, 70), (150, 0), (0, 0))), (260, 90)
    settings = Preprocessing(modality=modality, size=128, height=96, normalise=True)
    plain = prepare_picture(picture, settings)
    marked = prepare_picture(cv2.circle(picture.copy(), place, 3, (220,) * 3, -1), settings)
    change = cv2.absdiff(marked.pixels, plain.pixels).astype(np.float32)
    back = plain.window.put_back(np.atleast_3d(change).sum(axis=2), *picture.shape[1::-1])
    assert cv2.minMaxLoc(cv2.blur(back, (7, 7)))[3] == pytest.approx(place, abs=2)


def test_each_labelled_picture_gets_its_own_overlay_in_its_own_shape(oct_run, shell, tmp_path):
    for folder, size in (("a", (192, 160)), ("b", (300, 200))):
        save(tmp_path / "in" / folder / "scan.png", bscan(1, "DME", size))
    save(tmp_path / "in" / "photo.png", fundus())
    frames = np.stack([bscan(2), 0 * bscan(), bscan(3, "CNV")])
    write_dicom(tmp_path / "in" / "volume", dicom(frames, TOMOGRAPHY))
    result = shell("predict", tmp_path / "in", "--model", oct_run, "--heatmaps", tmp_path / "maps")
    paths = [row["heatmap"] for row in csv.DictReader(io.StringIO(result.out))]
    assert [Path(path).name.removesuffix(".heatmap.png") for path in paths] == [
        *("scan.png", "scan.png-2", ""),
        *("volume.001", "", "volume.003", ""),
    ]
    assert [Image.open(path).size for path in paths[:2]] == [(192, 160), (300, 200)]
    assert len(retifuse.load(oct_run).predict(tmp_path)) == len(paths)  # overlays are no input


def test_a_fused_model_shows_each_stream_and_a_blind_one_has_no_share(fused_model, tmp_path):
    model, scan = retifuse.load(fused_model), with_spot(bscan(), 60)
    (_, seeing, seen), (_, blind, unseen) = explain(model, scan, "DME").streams
    assert (seeing, blind) == pytest.approx((1, 0), abs=1e-3)
    assert (seen.max(), unseen.max()) == pytest.approx((1, 0), abs=0.1)
    (row,) = model.predict(scan, heatmaps=tmp_path)
    assert row.stream_shares == "small-vit 1.00; small-vit 0.00"
    assert (tmp_path / "image 0.streams.png").is_file()


def test_the_export_gives_each_streams_own_logits():
    torch = pytest.importorskip("torch", reason="needs the train extra")
    from retifuse.networks import network, specs, streams
    from retifuse.training.export import _Exported

    spec = specs.StreamSpec(backbone="test_resnet", pretrained=False)
    seeing, blind = (streams.Stream(spec, (32, 32), None) for _ in range(2))
    next(blind.parameters()).data.zero_()
    built = network.Network([seeing, blind], specs.FusionSpec(), specs.HeadSpec(), [OCT_CLASSES])
    images = torch.randint(255, (3, 32, 32, 1), dtype=torch.uint8)
    images[0] = 0
    logits, *_, alone = _Exported(built.eval(), images)(images)
    assert torch.allclose(alone[:, 0], logits, atol=1e-5)
    assert torch.allclose(alone[:, 1], logits.mean(0), atol=1e-5)
    assert not torch.allclose(logits[0], logits[1], atol=1e-4)


def with_spot(scan, column):
    return cv2.circle(scan.copy(), (column, 80), 9, 255, -1)


@pytest.mark.parametrize("column", [40, 150])
def test_a_class_activation_map_shows_the_task_that_refers(mapping_model, column):
    model, scan = retifuse.load(mapping_model), with_spot(bscan(), column)
    (row,) = model.predict(scan)
    assert (row.label, row.action) == ("NORMAL", "refer")
    assert cv2.minMaxLoc(explain(model, scan, row.label).values)[3] == pytest.approx(
        (column, 80), abs=9
    )
    assert explain(model, bscan(), "NORMAL").values.max() < 0.1


@pytest.mark.parametrize(
    ("backbone", "hidden", "has_maps"),
    [
        ("test_convnext", (), True),
        ("test_resnet", (), True),
        ("test_resnet", (8,), False),
        ("mobilenetv3_small_050", (), False),
    ],
)
def test_class_activation_maps_are_offered_only_where_they_are_exact(backbone, hidden, has_maps):
    torch = pytest.importorskip("torch", reason="needs the train extra")
    from retifuse.networks import activation_maps, network, specs, streams

    torch.manual_seed(0)
    stream = streams.Stream(specs.StreamSpec(backbone=backbone, pretrained=False), (64, 96), None)
    tasks, head = [OCT_CLASSES, binary_task("other")], specs.HeadSpec(hidden=hidden)
    built = network.Network([stream], specs.FusionSpec(), head, tasks).eval()
    first, second = torch.randint(255, (2, 2, 64, 96, 1), dtype=torch.uint8)
    assert activation_maps.has_class_maps(built, first) == has_maps
    if has_maps:
        maps = activation_maps.with_class_maps(built, second)[-1]
        assert torch.allclose(maps.mean((2, 3)), torch.cat(built(second).logits, 1), atol=1e-4)


def test_lesions_are_counted_and_drawn_where_they_are(lesion_model, shell, tmp_path):
    photo, places = (
        np.pad(fundus(), ((0, 40), (90, 0), (0, 0))),
        [(200, 80), (230, 170), (170, 130)],
    )
    for place in places:
        cv2.circle(photo, place, 7, (250, 235, 110), -1)
    save(tmp_path / "in" / "a.png", photo)
    save(tmp_path / "in" / "black.png", 0 * photo)
    result = shell(
        "predict", tmp_path / "in", "--model", lesion_model, "--lesions", tmp_path / "in"
    )
    rows = csv.DictReader(io.StringIO(result.out))
    assert [row["n_hard_exudates"] for row in rows] == ["3", ""]
    values = np.asarray(Image.open(tmp_path / "in" / "a.png.hard_exudates.png"))
    assert (values.shape, values.max()) == (photo.shape[:2], 255)
    centres = cv2.connectedComponentsWithStats((values > 127).astype(np.uint8))[3][1:]
    np.testing.assert_allclose(sorted(centres.tolist()), sorted(places), atol=1)
    changed = (np.asarray(Image.open(tmp_path / "in" / "a.png.lesions.png")) != photo).any(axis=2)
    for x, y in places:  # a line goes around each, and leaves the lesion itself as it is
        assert changed[y, x + 7 : x + 14].any()
        assert not changed[y - 3 : y + 4, x - 3 : x + 4].any()
    assert changed[:14, :80].any()  # the legend
    assert len(retifuse.load(lesion_model).predict(tmp_path / "in")) == 2


def test_lesions_need_a_model_that_outlines_them(oct_model, tmp_path):
    with pytest.raises(retifuse.RetifuseError, match="outlines no lesions"):
        oct_model.predict(bscan(), lesions=tmp_path)


def test_overlays_cost_no_second_decoding_or_pass(
    lesion_model, mapping_model, tmp_path, monkeypatch
):
    calls = []
    for owner, name in ((predictor, "read_scans"), (Runtime, "run")):

        def counted(*arguments, name=name, real=getattr(owner, name), **options):  # noqa: B008
            calls.extend([name] * (len(arguments[1]) if name == "run" else 1))  # one per picture
            return real(*arguments, **options)

        monkeypatch.setattr(owner, name, counted)
    paths = [save(tmp_path / "a.jpg", fundus(1, 3)), save(tmp_path / "b.png", bscan())]
    models = retifuse.load(lesion_model, mapping_model)
    rows = models.predict(paths, heatmaps=tmp_path / "maps", lesions=tmp_path / "maps")
    assert sorted(calls) == [*2 * ["read_scans"], *2 * ["run"]]
    assert [row.probabilities for row in rows] == [r.probabilities for r in models.predict(paths)]
    assert len(list((tmp_path / "maps").iterdir())) == 4


def test_a_later_job_replaces_no_picture_of_another_image(lesion_model, tmp_path):
    folders = {"heatmaps": tmp_path / "maps", "lesions": tmp_path / "lesions"}

    def job(seed):
        path = save(tmp_path / "inbox" / "OD.png", fundus(seed, 3))
        retifuse.predict(path, tmp_path / "a.csv", models=[lesion_model], **folders)
        (row,) = csv.DictReader(io.StringIO((tmp_path / "a.csv").read_text()))
        files = {path: path.read_bytes() for own in folders.values() for path in own.iterdir()}
        return [Path(row["heatmap"]), Path(row["lesion_picture"])], files

    (first, before), (second, after) = job(1), job(2)
    assert [path.name for path in first] == ["OD.png.heatmap.png", "OD.png.lesions.png"]
    assert before.items() < after.items()
    assert set(second) <= after.keys() - before.keys()
    assert (job(2), job(1)) == ((second, after), (first, after))
    Image.open(second[0]).verify()


def test_the_dark_edge_of_the_legend_shows_no_second_digit():
    grey, name = np.full((224, 224, 3), 128, np.uint8), "hard_exudates"
    red, green, _ = cv2.split(outlined(grey, {name: np.zeros((224, 224), np.uint8)}, {name: 7}))
    last_dark, last_coloured = (np.nonzero(ink)[1].max() for ink in (green < 100, green > red))
    assert last_dark <= last_coloured + 2
