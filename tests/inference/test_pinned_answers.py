"""What released models answer for drawn images. A change to the code must not change these."""

import json
from pathlib import Path

import drawing
import numpy as np
import pytest
from PIL import Image

import retifuse
from retifuse.images.preprocess import preprocess

STORED = Path(__file__).parents[1] / "stored"
PINNED = STORED / "answers.json"
MODELS = {
    "oct": "oct",
    "fundus": "fundus",
    "format-3": STORED / "format-3",
    "format-3-fundus": STORED / "format-3-fundus",
}


def pictures(modality):
    if modality == "oct":
        labels = enumerate(2 * drawing.OCT_CLASSES)
        return [drawing.bscan(900 + seed, label, (384, 320)) for seed, label in labels]
    photo = np.asarray(Image.open(Path(__file__).parents[2] / "examples" / "fundus.jpg"))
    return [photo, photo[::3, ::3], *(drawing.fundus(900 + seed, seed % 5) for seed in range(10))]


def answers(name):
    """The network's own probabilities too, since the input check rejects some drawings."""
    model = retifuse.load(MODELS[name])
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


@pytest.mark.parametrize("name", MODELS)
def test_a_released_model_answers_as_it_did(name):
    for now, then in zip(answers(name), json.loads(PINNED.read_bytes())[name], strict=True):
        assert now["answer"] == then["answer"]
        assert now["figures"] == pytest.approx(then["figures"], abs=2e-3)
