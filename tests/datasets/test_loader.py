import pytest
from drawing import write_table
from loading import labelled, touch

from retifuse.datasets.headings import Columns
from retifuse.datasets.loader import load_dataset
from retifuse.errors import RetifuseError
from retifuse.images.scan import Scan
from retifuse.presets import DR_STAGES


def identified(dataset):
    return [case.with_identity(Scan()) for case in dataset.cases]


def listing(data):
    dataset = load_dataset(data)
    dataset.require_sound()
    return [(s.path.name, s.label, s.patient, s.split) for s in identified(dataset)]


def test_class_folders_pass_over_clutter(tmp_path):
    touch(tmp_path, "b/1.png", "a/visit/2.JPG", "a/._2.JPG", "a/Thumbs.db", "README.txt")
    touch(tmp_path, ".ipynb_checkpoints/3.png", "__MACOSX/a/4.png", ".DS_Store")
    assert listing(tmp_path) == [("2.JPG", "a", "", ""), ("1.png", "b", "", "")]


@pytest.mark.parametrize(
    ("root", "beside"),
    [
        ("", "notes.txt"),
        ("OCT2017 /", "oct2017/OCT2017 /train/CNV/CNV-9-9.jpeg"),
        ("CellData/OCT/", "CellData/chest_xray/train/NORMAL/a.jpeg"),
        ("download/CellData/OCT/", "download/CellData/chest_xray/train/NORMAL/a.jpeg"),
    ],
)
def test_kermany(tmp_path, root, beside):
    touch(tmp_path, f"{root}train/CNV/CNV-0123-1.jpeg", f"{root}test/DME/DME-45-2.jpeg", beside)
    assert listing(tmp_path) == [
        ("DME-45-2.jpeg", "DME", "45", "test"),
        ("CNV-0123-1.jpeg", "CNV", "0123", "train"),
    ]


@pytest.mark.parametrize("folders", [("", ""), ("Age-related Macular/", "dataverse_files/")])
def test_octid(tmp_path, folders):
    touch(tmp_path, f"{folders[0]}AMRD1.jpeg", f"{folders[1]}NORMAL12.jpeg")
    assert [row[1] for row in listing(tmp_path)] == ["AMD", "NORMAL"]


def test_ddr(tmp_path):
    root = tmp_path / "DDR-dataset" / "DR_grading"
    touch(root, "train/007-1.jpg", "train/007-2.jpg", "valid/a.jpg", "test/b.jpg")
    touch(root.parent, "lesion_segmentation/train/image/007-1.jpg")
    (root / "train.txt").write_text("007-1.jpg 0\r\n007-2.jpg 5\r\n")
    (root / "valid.txt").write_text("a.jpg 2\n")
    (root / "test.txt").write_text("b.jpg 4")
    dataset = labelled(tmp_path, scale=DR_STAGES)
    dataset.require_sound()
    assert [(s.label, s.split) for s in dataset.cases] == [
        *zip(DR_STAGES.classes, ("train", "val", "test"), strict=True)
    ]
    assert listing(root / "test.txt") == [("b.jpg", "4", "", "test")]


def test_aptos(tmp_path):
    touch(tmp_path, "train_images/0024cdab0c1e.png", "train_images/7e9458de5707.png")
    touch(tmp_path, "test_images/1.png")
    write_table(tmp_path / "test.csv", "id_code", [[1]])
    write_table(tmp_path / "sample_submission.csv", "id_code,diagnosis", [[1, 0]])
    write_table(
        tmp_path / "train.csv", "id_code,diagnosis", [["0024cdab0c1e", 1], ["7e9458de5707", 0]]
    )
    expected = [("0024cdab0c1e.png", "1", "", ""), ("7e9458de5707.png", "0", "", "")]
    assert listing(tmp_path) == listing(tmp_path / "train.csv") == expected


def test_eyepacs(tmp_path):
    touch(tmp_path, "train/10_left.jpeg", "test/1_right.jpeg", "case/10_left.jpeg")
    write_table(tmp_path / "trainLabels.csv", "image,level", [["10_left", 0]])
    assert listing(tmp_path) == [("10_left.jpeg", "0", "10", "")]
    write_table(tmp_path / "retinopathy_solution.csv", "image,level,Usage", [["1_right", 2, "x"]])
    assert [(s.patient, s.eye, s.split) for s in identified(load_dataset(tmp_path))] == [
        ("10", "left", "train"),
        ("1", "right", "test"),
    ]


def test_idrid_whose_splits_reuse_the_same_names(tmp_path):
    root = tmp_path / "B. Disease Grading"
    for letter, part, grade in (("a", "Training", 3), ("b", "Testing", 4)):
        touch(root, f"1. Original Images/{letter}. {part} Set/IDRiD_001.jpg")
        table = root / "2. Groundtruths" / f"{letter}. IDRiD_Disease Grading_{part} Labels.csv"
        write_table(
            table,
            "Image name,Retinopathy grade,Risk of macular edema ,,",
            [["IDRiD_001", grade, 0]],
        )
    assert [(s.path.parent.name, s.label, s.split) for s in load_dataset(tmp_path).cases] == [
        ("a. Training Set", "3", "train"),
        ("b. Testing Set", "4", "test"),
    ]


def test_ids_and_paths_as_people_write_them(tmp_path):
    touch(tmp_path, "images/007.png", "images/7.png", "images/a.b.JPG", "scans/e\u0301.png")
    rows = [
        ["007", "x", "01"],
        ["7.png", "x", "1"],
        ["a.b", "y", "n/a"],
        ["scans\\é.png", "y", "2.0"],
    ]
    write_table(tmp_path / "grades.csv", "image,label,patient", rows)
    assert [(name, patient) for name, _, patient, _ in listing(tmp_path)] == [
        ("007.png", "01"),
        ("7.png", "1"),
        ("a.b.JPG", ""),
        ("e\u0301.png", "2"),
    ]


def test_a_patient_stays_one_however_a_spreadsheet_shows_the_number(tmp_path):
    touch(tmp_path, "a.png")
    forms = ["10009", "10009.0", '"10,009"', "10.009", "10\u00a0009", "1.0009E+04"]
    rows = [["a", "x", form] for form in (*forms, "0010009", "12e45", "1.23457E+11")]
    dataset = load_dataset(write_table(tmp_path / "t.csv", "image,label,patient", rows))
    assert [case.patient for case in dataset.cases] == ["10009"] * 6 + ["0010009", "12e45"]
    assert "row 10: a spreadsheet has rounded" in dataset.problems[0].message


@pytest.mark.parametrize(
    "pattern", ["{split}/{label}", "{label}/{split}", "export/{split}/{label}"]
)
def test_split_folders_inside_or_outside_and_beside_results(tmp_path, pattern):
    parts = [(label, split) for label in "ab" for split in ("test", "train")]
    touch(tmp_path, *(pattern.format(label=a, split=b) + "/1.png" for a, b in parts))
    touch(tmp_path, "runs/first/run.json", "results/metrics.json", "~$grades.xlsx")
    assert sorted((row[1], row[3]) for row in listing(tmp_path)) == parts


def test_an_archives_folder_is_no_class_but_one_class_stays_one(tmp_path):
    touch(tmp_path, "zip/export/a/1.png", "zip/export/b/2.png", "one/DME/p1/1.png")
    assert [row[1] for row in listing(tmp_path / "zip") + listing(tmp_path / "one")] == [
        "a",
        "b",
        "DME",
    ]


@pytest.mark.parametrize(
    ("suffix", "header", "line"),
    [
        ("txt", "", "{}.png {}"),
        ("csv", "image,label\n", "{},{}"),
        ("csv", "id_code,diagnosis\n", "{},{}"),
    ],
)
def test_a_table_for_each_split_loses_nothing(tmp_path, suffix, header, line):
    expected = [(str(label), split) for split in ("train", "val", "test") for label in range(7)]
    touch(tmp_path, *(f"images/{split}{label}.png" for label, split in expected))
    for split in ("train", "val", "test"):
        lines = (line.format(f"{split}{label}", label) for label in range(7))
        (tmp_path / f"{split}.{suffix}").write_text(header + "\n".join(lines))
    assert [(row[1], row[3]) for row in listing(tmp_path)] == expected


def test_a_namesake_from_another_split_does_not_stand_in(tmp_path):
    touch(tmp_path, "train/001.png", "test/002.png")
    write_table(
        tmp_path / "labels.csv", "image,label,split", [["001", "a", "train"], ["001", "b", "test"]]
    )
    with pytest.raises(RetifuseError, match="row 3: no file"):
        listing(tmp_path)


def test_a_table_that_is_passed_over_is_named(tmp_path, caplog):
    touch(tmp_path, "left/1.png", "right/2.png")
    write_table(tmp_path / "grades.csv", "Image ID,DR severity", [[1, 0]])
    load_dataset(tmp_path)
    assert "--label-column" in caplog.text


def test_saved_predictions_are_not_taken_for_labels(tmp_path):
    touch(tmp_path, "a/1.png", "b/2.png")
    write_table(tmp_path / "out.csv", "file,status,label,confidence", [["a/1.png", "ok", "b", 1]])
    assert [row[1] for row in listing(tmp_path)] == ["a", "b"]


def test_all_problems_come_at_once_with_their_rows(tmp_path):
    touch(tmp_path, *(f"{number}.png" for number in range(20)), "x/twin.png", "y/twin.png")
    rows = [[number, (0, 1, 2, 4)[number % 4], "train"] for number in range(16)]
    rows += [
        ["gone", 0, "val"],
        [16, 7, "val"],
        [17, "", "val"],
        [18, 0, "tset"],
        ["twin", 0, "val"],
    ]
    table = write_table(tmp_path / "labels.csv", "image,label,split", rows)
    with pytest.raises(RetifuseError) as raised:
        labelled(table).require_sound()
    for words in (
        "row 18: no file for 'gone'",
        "label '7' is none of NO_DR, MILD, MODERATE, SEVERE, PDR (labels.csv row 19)",
        "row 20: the label is empty",
        "row 21: the split is 'tset'",
        "row 22: 'twin' could be",
        "no image has the class SEVERE",
    ):
        assert words in str(raised.value)


def test_an_empty_class_folder_and_loose_images_are_reported(tmp_path):
    touch(tmp_path, "a/1.png", "b/2.png", "c/notes.txt", "3.png")
    assert [problem.kind for problem in load_dataset(tmp_path).problems] == [
        "bad_row",
        "empty_class",
    ]


@pytest.mark.parametrize(
    ("labels", "pairs", "expected"),
    [
        ("0 1 2 3 4 2.0", {}, "NO_DR NPDR NPDR NPDR PDR NPDR"),
        ("No_DR Mild Proliferate_DR", {}, "NO_DR NPDR PDR"),
        ("0 1 2", {}, "0 1 2"),
        ("cnv Normal NORMAL", {}, "CNV NORMAL NORMAL"),
        ("glaucoma Glaucoma glaucoma normal", {}, "glaucoma glaucoma glaucoma normal"),
        ("DR+ DR-", {}, "DR+ DR-"),
        ("CNV DRUSEN DME NORMAL", {"cnv": "AMD", "drusen": "AMD", "DME": ""}, "AMD AMD NORMAL"),
    ],
)
def test_classes_come_from_the_labels(tmp_path, labels, pairs, expected):
    touch(tmp_path, "a.png")
    table = write_table(tmp_path / "t.csv", "image,label", [["a", x] for x in labels.split()])
    dataset = labelled(table, pairs, DR_STAGES)
    assert [case.label for case in dataset.cases] == expected.split()


@pytest.mark.parametrize(
    "start",
    [
        "C:\\Study\\images\\",
        "\\\\server\\share\\export\\",
        "/Volumes/old disk/images/",
        "file:///D:/images/",
        "project/study/images/",
        ".\\Images\\",
        "",
    ],
)
def test_paths_from_another_computer_or_folder(tmp_path, start):
    names = ["P1/OD.jpg", "P2/OD.jpg", "P2/OS.jpg"]
    touch(tmp_path, *(f"images/{name}" for name in names))
    table = write_table(tmp_path / "t.csv", "image,label", [(start + name, 0) for name in names])
    assert [case.name for case in load_dataset(table).cases] == [f"images/{one}" for one in names]


@pytest.mark.parametrize(
    ("cells", "present"),
    [
        (["C:\\S\\P1\\OD.jpg", "C:\\S\\P2\\OD.jpg"], ["P2/OD.jpg"]),
        (["C:\\S\\P1\\OD.jpg", "C:\\S\\P2\\OD.jpg"], ["OD.jpg"]),
        (["C:\\S\\P1\\OD.jpg"], ["P1/OS.jpg", "P2/OD.jpg"]),
        (["C:\\S\\test\\001.jpg"], ["train/001.jpg"]),
        (["visit2/001.jpg"], ["visit1/001.jpg"]),
        (["new/001.jpg"], ["new/002.jpg", "backup/new/001.jpg"]),
    ],
)
def test_a_namesake_never_stands_in_for_a_moved_file(tmp_path, cells, present):
    touch(tmp_path, *present)
    table = write_table(tmp_path / "t.csv", "image,label", [(cell, 0) for cell in cells])
    assert load_dataset(table).problems[0].file == cells[0]


def test_further_columns_are_read_for_each_set(tmp_path):
    touch(tmp_path, "x/a.png", "y/a.png")
    for fold, name in enumerate("xy"):
        write_table(tmp_path / name / "labels.csv", "image,label,Fold", [("a", 0, fold)])
    dataset = load_dataset([tmp_path / "x", tmp_path / "y"], Columns(others=("fold", "source")))
    assert [case.others for case in dataset.cases] == [("0", "x"), ("1", "y")]
