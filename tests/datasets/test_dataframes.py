"""A DataFrame works wherever a table does, and a table wherever images do."""

import csv
import subprocess
import sys
from datetime import date
from pathlib import Path

import pytest
from drawing import OCT_CLASSES, bscan, save, write_table
from loading import labelled, touch

import retifuse
from retifuse import RetifuseError

MODEL = Path(__file__).parents[1] / "stored" / "format-3" / "model"


@pytest.fixture(params=["pandas", "polars"])
def library(request):
    return pytest.importorskip(request.param)


@pytest.fixture
def pandas():
    return pytest.importorskip("pandas")


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_missing_values_floats_dates_and_categories(library, here):
    touch(here, "images/001.png", "images/002.png", "images/003.png")
    frame = library.DataFrame(
        {
            "image": [1, 2, 3],
            "dr": [0.0, float("nan"), 4.0],
            "dme": [True, False, None],
            "patient": [10009, None, 123456789012],
            "eye": ["R", None, "L"],
            "date": [date(2024, 2, 1), None, date(2023, 1, 2)],
        }
    )
    if library.__name__ == "pandas":
        frame = frame.astype({"eye": "category", "dr": "float32", "date": "datetime64[ns]"})
    else:
        frame = frame.cast({"eye": library.Categorical, "dr": library.Float32})
    cases = labelled(frame, label=["dr", "dme"]).cases
    assert [(c.name, c.label, c.targets.get("dme"), c.patient, c.eye, c.date) for c in cases] == [
        ("images/001.png", "0", "true", "10009", "right", "20240201"),
        ("images/002.png", "", "false", "", "", ""),
        ("images/003.png", "4", None, "123456789012", "left", "20230102"),
    ]


def test_paths_start_at_the_working_directory_or_below_it(pandas, here):
    touch(here, "study/images/a.png")
    for cell in ("study/images/a.png", "images/a.png", here / "study" / "images" / "a.png"):
        (case,) = labelled(pandas.DataFrame({"image": [cell], "label": ["x"]})).cases
        assert case.path.resolve() == here / "study" / "images" / "a.png"


def test_a_named_index_nullable_types_and_a_filtered_frame(pandas, here):
    touch(here, "a.png", "b.png")
    frame = pandas.DataFrame({"image": list("xab"), "label": [1, 2, 3], "patient": [1, None, 3]})
    frame = frame.convert_dtypes()[1:]
    for form in (frame, frame.set_index("image"), frame.set_index(["patient", "image"])):
        assert [(c.label, c.patient) for c in labelled(form).cases] == [("2", ""), ("3", "3")]


def test_problems_name_the_row_and_the_folder(library, here):
    touch(here, "a.png")
    frame = library.DataFrame(
        {"image": ["a", "gone", "a"], "label": [None, "x", "x"], "patient": [1.0, 2.0, 2.0**60]}
    )
    with pytest.raises(RetifuseError) as raised:
        labelled(frame).require_sound()
    for words in ("DataFrame row 0: the label is empty", "row 1: no file", f"path from {here}"):
        assert words in str(raised.value)
    assert "row 2: a spreadsheet has rounded" in str(raised.value)


def test_frames_and_tables_mix_as_several_sets(library, here):
    touch(here, "a.png")
    frame = library.DataFrame({"image": ["a"], "label": ["x"]})
    data = [frame, write_table(here / "site.csv", "image,label", [("a", "y")]), frame]
    assert [case.source for case in labelled(data).cases] == ["DataFrame 1", "site", "DataFrame 3"]


def test_what_is_no_truth_is_refused(library):
    answers = library.DataFrame({name: ["a"] for name in ("file", "label", "status", "confidence")})
    with pytest.raises(RetifuseError, match="a model's predictions"):
        retifuse.audit(answers)
    with pytest.raises(RetifuseError, match="not as a Series"):
        retifuse.audit(answers["file"])


def test_neither_library_is_imported(tmp_path):
    touch(tmp_path, "a.png")
    write_table(tmp_path / "labels.csv", "image,label", [("a", 0)])
    code = "import sys, retifuse; retifuse.audit('.'); print({'pandas', 'polars'} & {*sys.modules})"
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True)
    assert done.stdout.strip() == b"set()"


@pytest.fixture
def scans(here):
    labels = [OCT_CLASSES[at % 4] for at in range(24)]
    names = [f"scans/{at}.png" for at in range(24)]
    for at, (name, label) in enumerate(zip(names, labels, strict=True)):
        save(here / name, bscan(5000 + at, label))
    return {"image": names, "label": labels, "patient": [f"new{at}" for at in range(24)]}


def test_audit_evaluate_calibrate_and_predict(library, scans):
    frame = library.DataFrame(scans)
    assert retifuse.audit(frame).by_class == dict.fromkeys(OCT_CLASSES, 6)
    assert retifuse.evaluate(frame, MODEL, "results").metrics["n"] == 24
    rows = retifuse.calibrate(frame, MODEL, "calibrated").predict(frame)
    assert [(Path(row.file).as_posix(), row.patient) for row in rows] == [
        *zip(scans["image"], scans["patient"], strict=True)
    ]


def test_train_and_compare(pandas, scans, tiny_recipe):
    frame = pandas.DataFrame(scans)
    run = retifuse.train(frame, "run", recipe=tiny_recipe, epochs=1)
    assert retifuse.info(run).tasks[0].classes == OCT_CLASSES
    external = [save(Path(f"{at}.png"), bscan(at, one)) for at, one in enumerate(OCT_CLASSES)]
    retifuse.compare(
        frame,
        "study",
        recipe=tiny_recipe,
        epochs=1,
        external=pandas.DataFrame({"image": external, "label": OCT_CLASSES}),
    )
    assert pandas.read_csv("study/comparison.csv")["external_n"][0] == 4


def test_a_table_gives_predict_its_patients_eyes_and_dates(scans, here, shell):
    rows = [
        ("..\\scans\\0.png", "P1", "OD", "30/06/2020", "any"),
        ("gone.png", "P2", "", "", "text"),
        ("../scans/3.png", "P1", "OD", "01/02/2024", ""),
    ]
    table = write_table(here / "lists" / "visits.csv", "file,patient,eye,date,split", rows)

    def predicted(*options):
        result = shell("predict", table, "--model", MODEL, *options)
        assert result.status == 1
        lines = csv.DictReader(result.out.splitlines())
        return [(Path(row["file"]).name, row["patient"], row["eye"]) for row in lines]

    expected = [("0.png", "P1", "right"), ("gone.png", "P2", ""), ("3.png", "P1", "right")]
    assert predicted() == expected
    assert sorted(predicted("--by", "eye")) == [expected[2], expected[1]]
    assert retifuse.load(MODEL).predict(table)[2].case.date == "20240201"


def test_a_table_without_images_is_refused_unless_it_lies_among_them(scans, here):
    table, model = write_table(here / "ages.csv", "name,age", [("a", 1)]), retifuse.load(MODEL)
    with pytest.raises(RetifuseError, match="needs a column headed 'image'; found: name, age"):
        model.predict(table)
    assert [row.status == "error" for row in model.predict([table, "scans/0.png"])] == [1, 0]
