import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from retifuse.images.preprocess import preprocess
from retifuse.networks.heads import NO_LABEL
from retifuse.presets import OCT_CLASSES, binary_task
from retifuse.training import synthetic
from retifuse.training.augment import augmented
from retifuse.training.recipe import TrainingSettings, load_recipe

TASKS = (OCT_CLASSES, binary_task("other_disease"))
CNV, DME, DRUSEN, NORMAL = range(4)
NO_MASK = np.zeros((96, 320, 0), np.uint8)


def healthy():
    """Flattened, with a pit at 60 % of the width."""
    rows, across = np.arange(96)[:, None], np.linspace(0, 1, 320)
    surface = 36 + 12 * np.exp(-(((across - 0.6) / 0.05) ** 2))
    levels = 110 * ((rows >= surface) & (rows < 72)) + 110 * (np.abs(rows - 60) < 2)
    return levels.astype(np.uint8)[..., None]


def drawn(label, tasks=TASKS, seed=0, **shares):
    labels, random = np.array([label, 0][: len(tasks)]), np.random.default_rng(seed)
    scan, _ = augmented(
        healthy(), NO_MASK, labels, tasks, TrainingSettings(**shares), False, random
    )
    return labels.tolist(), not np.array_equal(scan, healthy())


def test_the_layers_and_the_fovea_are_found():
    retina = synthetic.Retina.of(healthy())
    assert retina.fovea == pytest.approx(0.6, abs=0.03)
    assert (retina.surface[50], retina.rpe[50]) == pytest.approx((36, 60), abs=1.5)


@pytest.mark.parametrize(
    ("setting", "labels"),
    [
        ("drawn_oedema", [DME, 0]),
        ("drawn_drusen", [DRUSEN, 0]),
        ("drawn_cnv", [CNV, 0]),
        ("drawn_other_disease", [NO_LABEL, 1]),
        ("off_centre", [NORMAL, 0]),
    ],
)
def test_a_drawn_finding_changes_the_scan_and_its_labels(setting, labels):
    assert drawn(NORMAL, **{setting: 0.999}) == (labels, True)
    assert drawn(CNV, **{setting: 0.999}) == ([CNV, 0], False)


def test_nothing_is_drawn_that_the_tasks_cannot_name():
    assert drawn(NORMAL, TASKS[:1], drawn_other_disease=0.999) == ([NORMAL], False)


def test_a_hole_is_also_cut_into_real_oedema():
    assert drawn(DME, drawn_other_disease=0.999) == ([NO_LABEL, 1], True)
    assert drawn(DME, TASKS[:1], drawn_other_disease=0.999) == ([DME], False)


@given(st.integers(0, 2**32))
def test_a_hole_opens_the_inner_retina(seed):
    scan = synthetic.with_hole_in_oedema(healthy(), np.random.default_rng(seed))
    assert scan[46, 100:170].min() < 60 < healthy()[46, 100:170].min()


@given(st.integers(0, 2**32))
def test_the_hyaloid_leaves_the_retina_as_it_is(seed):
    scan = synthetic.with_hyaloid(healthy(), np.random.default_rng(seed))
    assert scan[:36].any()
    assert np.array_equal(scan[50:], healthy()[50:])


@given(st.integers(0, 2**32))
def test_an_off_centre_slice_has_a_shallow_pit_or_none(seed):
    random = np.random.default_rng(seed)
    assert synthetic.Retina.of(synthetic.periphery(healthy(), random)).surface.max() < 43
    filled, full_depth = synthetic.edge_of_the_pit(healthy(), random), healthy()[:50, 192].sum()
    assert full_depth < filled[:50, 192].sum() < healthy()[:50, 0].sum()


@given(st.integers(0, 2**32), st.sampled_from([0, 255, None]))
def test_any_scan_can_be_drawn_on(seed, level):
    random = np.random.default_rng(seed)
    scan = random.integers(256, size=(32, 64, 1), dtype=np.uint8)
    scan = scan if level is None else np.full_like(scan, level)
    for draw in (synthetic.off_centre, synthetic.with_drusen, synthetic.with_other_disease):
        assert draw(scan, random).shape == scan.shape
    for draw in (
        synthetic.with_hyaloid,
        synthetic.with_hole_in_oedema,
        synthetic.with_neovascularisation,
    ):
        assert draw(scan, random).shape == scan.shape
    assert synthetic.with_oedema(scan, random, cysts=True).shape == scan.shape


def test_the_range_of_grey_levels_does_not_change_the_input():
    scan = np.pad(healthy()[..., 0] + 10, ((60, 60), (0, 0)), constant_values=10)
    scan[:30] = 255  # a margin
    settings = load_recipe("oct").preprocessing
    full, narrow = (preprocess(np.uint8(scan * gain), settings) for gain in (1, 100 / 255))
    assert np.abs(full.astype(int) - narrow).mean() < 2
