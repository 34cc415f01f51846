import csv
import io
from pathlib import Path

import cv2
import numpy as np
import pytest
from device_files import TOMOGRAPHY, dicom, write_dicom
from drawing import bscan, fundus, save
from PIL import Image
from retifuse.inference.heatmaps import explain

import retifuse
from retifuse.images.preprocess import Preprocessing, prepare_picture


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


def test_a_fused_model_shows_each_stream_and_a_blind_one_has_no_share(
    oct_data, tiny_recipe, tmp_path, monkeypatch
):
    from retifuse.training import pipeline

    def with_a_blind_stream(*arguments, build=pipeline.build_network):
        network = build(*arguments)
        network.streams[1].backbone.embed.weight.requires_grad_(False).zero_()
        return network

    monkeypatch.setattr(pipeline, "build_network", with_a_blind_stream)
    small = {"patch": 8, "width": 16, "depth": 1, "heads": 2, "head_width": 8, "mlp": [32]}
    overrides = {"streams": 2 * [{"backbone": "small-vit", "vit": small}], "training.epochs": 15}
    run = retifuse.train(oct_data, tmp_path / "run", recipe=tiny_recipe, overrides=overrides)
    model, scan = retifuse.load(run), bscan(5, "CNV")
    (_, seeing, seen), (_, blind, unseen) = explain(model, scan, "CNV").streams
    assert (seeing, blind) == pytest.approx((1, 0), abs=1e-3)
    assert (seen.max(), unseen.max()) == pytest.approx((1, 0), abs=0.1)
    (row,) = model.predict(scan, heatmaps=tmp_path)
    assert row.stream_shares.startswith("small-vit ")
    assert (tmp_path / "image 0.streams.png").is_file()
