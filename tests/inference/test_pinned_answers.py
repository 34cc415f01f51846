"""What release 0.3.0 answered for drawn images. A change to the code must not change these."""

import json
from pathlib import Path

import cv2
import drawing
import numpy as np
import pytest
from PIL import Image

import retifuse
from retifuse.images.preprocess import Preprocessing, preprocess

STORED = Path(__file__).parents[1] / "stored"
PINNED = STORED / "answers.json"
MODELS = ("format-1", "format-2", "format-3", "format-3-fundus")
# As in the starters and the default recipes of that release.
NORMALISED = {
    "oct input": Preprocessing(modality="oct", size=320, height=96, normalise=True),
    "fundus input": Preprocessing(modality="fundus", size=416, normalise=True),
}


def pictures(modality):
    if modality == "oct":
        labels = enumerate(2 * drawing.OCT_CLASSES)
        return [drawing.bscan(900 + seed, label, (384, 320)) for seed, label in labels]
    photo = np.asarray(Image.open(Path(__file__).parents[2] / "examples" / "fundus.jpg"))
    return [photo, photo[::3, ::3], *(drawing.fundus(900 + seed, seed % 5) for seed in range(10))]


def answers(name):
    """The network's own probabilities too, for any drawing that gets no label."""
    model = retifuse.load(STORED / name)
    settings = model.manifest.preprocessing
    drawn = pictures(settings.modality)
    probabilities = model.probabilities([preprocess(picture, settings) for picture in drawn])
    return [
        {
            "answer": [row.status, row.label, row.referable],
            "figures": [round(value, 5) for value in (row.confidence or 0, *own.tolist())],
        }
        for row, own in zip(model.predict(drawn), probabilities, strict=True)
    ]


def inputs(name):
    """The spread, and the mean of each cell in a grid."""
    settings = NORMALISED[name]
    prepared = (preprocess(one, settings).astype(float) for one in pictures(settings.modality)[:4])
    return [
        np.r_[one.std(), cv2.resize(one, (4, 4), interpolation=cv2.INTER_AREA).ravel()]
        .round(2)
        .tolist()
        for one in prepared
    ]


@pytest.mark.parametrize("name", MODELS)
def test_a_released_model_answers_as_it_did(name):
    for now, then in zip(answers(name), json.loads(PINNED.read_bytes())[name], strict=True):
        assert now["answer"] == then["answer"]
        assert now["figures"] == pytest.approx(then["figures"], abs=2e-3)


@pytest.mark.parametrize("name", NORMALISED)
def test_a_released_model_gets_the_input_that_it_did(name):
    np.testing.assert_allclose(inputs(name), json.loads(PINNED.read_bytes())[name], atol=0.2)
