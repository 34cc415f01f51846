"""The tasks that labels give: never a wrong scale, and never a lost finding."""

import shutil

import pytest
from drawing import write_table
from loading import labelled, touch

from retifuse import RetifuseError, presets
from retifuse.datasets.loader import load_dataset
from retifuse.presets import DR_GRADES, DR_STAGES
from retifuse.tasks import TaskSpec

GRADES = DR_GRADES.classes
DME = TaskSpec(name="dme", kind="binary", positive=("2",), optional=True)
LESIONS = TaskSpec(name="lesions", kind="segmentation", classes=("a", "b"), optional=True)
RECIPE = (TaskSpec(name="dr", optional=True), DME, LESIONS)


@pytest.fixture
def table(tmp_path):
    """A table whose rows get an image each."""

    def write(header, rows, name="labels.csv"):
        rows = [(at, *row) if isinstance(row, tuple) else (at, row) for at, row in enumerate(rows)]
        touch((tmp_path / name).parent, *(f"{row[0]}.png" for row in rows))
        return write_table(tmp_path / name, f"image,{header}", rows)

    return write


@pytest.fixture
def idrid(tmp_path):
    rows = [(f"IDRiD_{at:03}", at % 5, at % 3) for at in range(15)]
    touch(tmp_path, *(f"train/{row[0]}.jpg" for row in rows))
    header = "Image name,Retinopathy grade,Risk of macular edema ,,"
    write_table(tmp_path / "a. IDRiD_Disease Grading_Training Labels.csv", header, rows)
    return tmp_path


def column(dataset, task):
    return [case.targets.get(task, "") for case in dataset.cases]


@pytest.mark.parametrize("specs", [(), RECIPE])
def test_idrids_oedema_column_holds_no_dr_grades(idrid, specs):
    dataset = labelled(idrid, specs=specs, label="Risk of macular edema")
    task = dataset.tasks[0]
    assert (task.preset, task.classes, task.referred) == (None, ("0", "1", "2"), ("1", "2"))
    assert [case.label for case in dataset.cases[:4]] == ["0", "1", "2", "0"]


@pytest.mark.parametrize("label", [None, ["dr", "dme"]])
def test_idrid_gives_a_recipe_both_of_its_tasks(idrid, label):
    dataset = labelled(idrid, specs=RECIPE, label=label)
    assert [task.name for task in dataset.tasks] == ["dr", "dme"]
    assert column(dataset, "dr")[:5] == list(GRADES)
    assert column(dataset, "dme")[:3] == ["false", "false", "true"]


@pytest.mark.parametrize(
    ("heading", "options"),
    [
        ("label", {"pairs": {"0": "0"}}),
        ("label", {"pairs": {name: name for name in "01234"}}),
        ("label", {"classes": list("01234")}),
        ("Cataract grade", {"label": "cataract grade"}),
        ("quality", {"label": "quality"}),
    ],
)
def test_numbers_0_to_4_need_not_be_dr_grades(table, heading, options):
    dataset = labelled(table(heading, "01234"), **options)
    dataset.require_sound()
    assert (dataset.tasks[0].classes, dataset.tasks[0].preset) == (tuple("01234"), None)


def test_worded_grades_can_be_kept_too(table):
    path = table("label", [f"Grade {number}" for number in range(5)])
    assert labelled(path, {"Grade 0": "Grade 0"}).tasks[0].classes[0] == "Grade 0"
    assert labelled(path, {"Grade 0": "NO_DR"}).tasks[0].classes == GRADES


@pytest.mark.parametrize("both", ["DR;DME", "DR|DME", "DR+DME", '"DR, DME"', "DR/DME", "DR & DME"])
def test_two_findings_in_a_cell_are_not_one_class(table, both):
    path = table("label", ["normal", "DR", "DME", both] * 3)
    with pytest.raises(RetifuseError, match=r"is\.\nGive each finding a column.*--label-column"):
        labelled(path).require_sound()
    assert "(labels.csv row 5, 9, 13)" in labelled(path).problems[0].message
    kept = labelled(path, {both.strip('"'): both.strip('"')})
    assert (len(kept.tasks[0].classes), kept.problems) == (4, [])


@pytest.mark.parametrize(
    "wording",
    [
        "None|Mild|Moderate|Severe|Proliferative",
        "NoDR|Mild_DR|mod. NPDR|Very severe NPDR|High-risk PDR",
        "0 - No DR|1 - Mild|2: Moderate|3 = Severe|4. Proliferative DR",
        "No DR (0)|Mild (1)|Moderate (2)|Severe (3)|PDR (4)",
        "1 - No DR|2 - Mild|3 - Moderate|4 - Severe|5 - Proliferative",
        "Grade 0|Grade 1|grade2|DR3|Level 4",
        "No apparent retinopathy|Mild non-proliferative diabetic retinopathy|"
        "Moderate nonproliferative DR (NPDR)|Severe Non Proliferative Retinopathy|"
        "Proliferative diabetic retinopathy (PDR)",
    ],
)
def test_dr_grades_in_any_wording(table, wording):
    dataset = labelled(table("grade", [*wording.split("|"), "Not gradable"]))
    assert (column(dataset, "label"), dataset.problems) == (list(GRADES), [])


@pytest.mark.parametrize(
    "label",
    ["DR", "DR+", "No PDR", "pre-proliferative", "Mild to moderate", "1-2", "2.5", "-1", "5", "R1"],
)
def test_what_is_no_dr_grade(label):
    assert presets.dr_name(label) is None


@pytest.mark.parametrize(
    ("heading", "labels"),
    [
        ("grade", ["No DR", "Mild", "Moderate NPDR", "Severe", "0", "Mild NPDR"]),
        ("DR grade", ["None", "Mild", "Moderate", "Severe"]),
    ],
)
def test_dr_grades_without_pdr_are_four_grades(table, heading, labels):
    dataset = labelled(path := table(heading, labels))
    (task,) = dataset.tasks
    assert (task.classes, task.referred, dataset.problems) == (GRADES[:4], GRADES[2:4], [])
    assert presets.match_class("PDR", task) is None
    assert labelled(path, scale=DR_STAGES).tasks[0].classes == ("NO_DR", "NPDR")


@pytest.mark.parametrize(
    ("scale", "first_referred"),
    [
        ("R0 R1 R2 R3", "R2"),
        ("R0 R1 R2 R3S R3A", "R2"),
        ("R0 R1", "R1"),
        ("M0 M1", "M1"),
        ("Stage_0 Stage_1 Stage_2 Stage_3 Stage_4", "Stage_1"),
        ("none mild moderate severe", "mild"),
    ],
)
def test_names_that_state_their_order_are_a_scale(table, scale, first_referred):
    (task,) = labelled(table("grade", scale.split()[::-1])).tasks
    assert (task.kind, task.classes, task.preset) == ("ordinal", tuple(scale.split()), None)
    assert (task.normal, task.referred[0]) == (task.classes[:1], first_referred)


@pytest.mark.parametrize("labels", ["0 1 2", "class0 class1", "R1 R2 R3", "R0 M1", "yes no"])
def test_no_other_order_is_guessed(table, labels):
    (task,) = labelled(table("label", labels.split())).tasks
    assert (task.kind, task.is_screening) == ("categorical", False)


def test_the_users_scale_outranks_the_names(table):
    path = table("label", ["R0", "R1", "R2", "R3"])
    assert labelled(path, refer_from="r3").tasks[0].referred == ("R3",)
    (task,) = labelled(path, classes=["R1", "R0", "R2", "R3"]).tasks
    assert sorted(task.classes, key=task.severity) == ["R1", "R0", "R2", "R3"]
    assert task.normal == ("R1",)


def test_an_optional_task_yields_to_the_labels_but_the_users_scale_does_not(table):
    base = [TaskSpec(name="dr", classes=GRADES, optional=True)]
    assert labelled(table("label", "01"), specs=base).tasks[0].classes == ("0", "1")
    assert labelled(table("label", "01234"), specs=base).tasks[0].classes == GRADES
    dataset = labelled(table("label", "abx"), specs=RECIPE, classes="ba")
    assert (dataset.tasks[0].name, dataset.tasks[0].normal) == ("label", ("b",))
    assert "the label 'x' is none of b, a" in dataset.problems[0].message


def test_several_tasks_with_empty_cells(table):
    rows = [
        (0, "no", 0),
        (2, "Yes", ""),
        (4, "", 2),
        ("", 1, 1),
        (1, "ungradable", "n/a"),
        (3, 0, 0),
    ]
    dataset = labelled(table("dr,dme,amd", rows), label=["dr", "dme", "amd"])
    dataset.require_sound()
    assert [task.kind for task in dataset.tasks] == ["ordinal", "binary", "ordinal"]
    assert column(dataset, "dr") == ["NO_DR", "MODERATE", "PDR", "", "MILD", "SEVERE"]
    assert column(dataset, "dme") == ["false", "true", "", "true", "", "false"]
    assert column(dataset, "amd") == ["0", "", "2", "1", "", "0"]


def test_a_task_that_is_asked_for_must_have_labels(table):
    with pytest.raises(RetifuseError, match=r"no labels for the task 'oedema'.*image, dr, dme"):
        labelled(table("dr,dme", [(0, 0), (4, 1)]), label=["dr", "oedema"])


def test_each_set_writes_a_binary_task_its_own_way(table):
    graded = table("dr,dme", [(grade, grade % 3) for grade in range(5)], "graded/labels.csv")
    plain = table("dme", [0, 1], "plain/labels.csv")
    worded = table("level,dme", [(0, "No DME"), (2, "DME")], "worded/labels.csv")
    dataset = labelled([graded, plain, worded], specs=RECIPE)
    dataset.require_sound()
    assert [case.source for case in dataset.cases] == 5 * ["graded"] + 2 * ["plain"] + 2 * [
        "worded"
    ]
    assert dataset.cases[5].name == "plain/0.png"
    assert column(dataset, "dr")[4:] == ["PDR", "", "", "NO_DR", "MODERATE"]
    assert [label == "true" for label in column(dataset, "dme")] == [0, 0, 1, 0, 0, 0, 1, 0, 1]


def test_only_a_lower_grade_is_absent(table):
    path = table("dr,dme", [(0, 0), (1, 2), (2, "yes"), (3, 3), (4, "?CSME")])
    dataset = labelled(path, specs=RECIPE)
    assert column(dataset, "dme") == ["false", "true", "true"]
    assert [one.cause[:13] for one in dataset.problems[:2]] == ["the label '3'", "the label '?C"]


def test_a_binary_main_task_may_be_written_as_0_and_1(table):
    dataset = labelled(table("dme", [0, 1]), specs=RECIPE, label="dme")
    assert column(dataset, "dme") == ["false", "true"]


def test_another_findings_task_never_takes_the_dr_column(table):
    with pytest.raises(RetifuseError, match="--label-column"):
        labelled(table("dr", [0, 1]), specs=[TaskSpec(name="glaucoma")])


def test_mask_columns_give_paths_and_may_be_empty(table, tmp_path):
    touch(tmp_path, "masks/a.png")
    rows = [(0, "masks/a.png", ""), ("", "", "masks\\a.png"), (2, "", ""), (4, "gone.png", "")]
    dataset = labelled(table("dr,mask_a,Mask B", rows), specs=RECIPE)
    mask = tmp_path / "masks" / "a.png"
    assert [case.masks for case in dataset.cases] == [{"mask_a": mask}, {"mask_b": mask}, {}]
    assert dataset.tasks[-1].kind == "segmentation"
    assert "row 5: no file for 'gone.png'" in dataset.problems[0].message


def test_an_error_leads_with_its_remedy_and_counts_a_wrong_name_once(table):
    path = table("label,split", [("ab"[at % 2], "holdout" if at else "train") for at in range(99)])
    with pytest.raises(RetifuseError) as raised:
        labelled(path).require_sound()
    assert str(raised.value).splitlines()[1:] == [
        "Write train, val or test as the split, or set it aside with --split-column none:",
        "  labels.csv row 3, 4, 5 and 95 more: the split is 'holdout'",
    ]
    labelled(path, split="none").require_sound()


@pytest.mark.parametrize("heading", ["healthy", "No DR", "is_normal", "glaucoma_free"])
@pytest.mark.parametrize(("no", "yes"), [("0", "1"), ("false", "true"), ("No", "Yes")])
def test_yes_is_normal_under_a_heading_that_names_health(table, heading, no, yes):
    data = table(f"label,{heading}", [("DME", no), ("NORMAL", yes)])
    for label in (heading, ["label", heading]):
        task = labelled(data, label=label).tasks[-1]
        assert (task.normal, task.referred) == ((yes,), (no,))


@pytest.mark.parametrize("absent", ["none", "No", "negative", "0"])
def test_the_absence_of_a_further_finding_is_its_normal_class(table, absent):
    data = table("label,cup", [("DME", "suspect"), ("NORMAL", absent), ("DME", "large")])
    task = labelled(data, label=["label", "cup"]).tasks[1]
    assert (task.normal, task.referred) == ((absent,), ("large", "suspect"))


def test_a_task_that_keeps_every_eye_from_being_cleared_is_named(table, caplog):
    labelled(table("label,cup", [("DME", "a"), ("NORMAL", "b")]), label=["label", "cup"])
    assert "'cup' has no normal class" in caplog.text


def test_a_grade_that_counts_as_absent_is_named(table, caplog):
    labelled(table("dr,dme", [(0, 0), (2, 1), (4, 2)]), specs=RECIPE)
    assert "1 counts as absent and 2 as present" in caplog.text


def test_ditto_marks_are_filled_down_in_a_further_task(table):
    rows = [("DME", "yes"), ("DME", "ditto"), ("DME", "ditto"), ("NORMAL", "no")]
    dataset = labelled(table("label,dme", rows), label=["label", "dme"])
    assert column(dataset, "dme") == ["true", "true", "true", "false"]


@pytest.mark.parametrize("heading", ["Non-proliferative DR", "non_exudative_amd", "no_of_drusen"])
def test_a_heading_that_only_begins_like_a_denial_names_a_disease(table, heading):
    data = table(f"label,{heading}", [("DME", 1), ("NORMAL", 0)])
    assert labelled(data, label=heading).tasks[0].normal == ("0",)
    assert labelled(data, label=["label", heading]).tasks[1].normal == ("false",)


@pytest.mark.parametrize(
    ("classes", "normal"),
    [
        (("CNV", "NO_DME", "NORMAL"), ("NORMAL",)),
        (("non-referable", "referable"), ("non-referable",)),
        (("Glaucoma", "No glaucoma"), ("No glaucoma",)),
        (("non-proliferative", "proliferative"), ()),
    ],
)
def test_the_normal_class(classes, normal):
    assert presets.task_for(classes).normal == normal


@pytest.mark.parametrize("specs", [(), RECIPE])
@pytest.mark.parametrize("heading", ["AREDS stage", "cataract_grade", "Scheie grade", "Haze (0-4)"])
def test_another_scale_from_0_to_4_refers_grade_1(table, heading, specs, caplog):
    path = table(heading, "01234")
    (task,) = labelled(path, specs=specs, label=heading).tasks
    assert (task.preset, task.normal, task.referred) == (None, ("0",), tuple("1234"))
    assert ("--classes NO_DR,MILD" in caplog.text) == heading.startswith(("Scheie", "Haze"))
    assert labelled(path, specs=specs, label=heading, classes=GRADES).cases[1].label == "MILD"


@pytest.mark.parametrize(
    "heading",
    "label|level|diagnosis|Grade (0=none)|DRGrade|ETDRS|Grader B|final_labels|Leeds DR".split("|"),
)
def test_0_to_4_are_dr_grades_under_a_heading_that_names_nothing_else(table, heading):
    assert labelled(table(heading, "01234"), label=heading).tasks[0].classes == GRADES


def test_grades_that_name_dr_need_no_known_heading(table):
    path = table("Leeds", ["No DR", "Mild", "Proliferative"])
    assert labelled(path, label="Leeds").tasks[0].classes == GRADES


def test_oedema_grades_keep_their_meaning_without_a_2(idrid, table):
    for at in range(2, 15, 3):
        (idrid / "train" / f"IDRiD_{at:03}.jpg").unlink()
    (path,) = idrid.glob("*.csv")
    plain = path.with_name("plain.csv")
    plain.write_text(path.read_text().replace("Risk of macular edema", "dme"))
    lines = path.read_text().splitlines()
    path.write_text("\n".join(line for line in lines if line.split(",")[2] != "2"))
    own = shutil.copy(path, path.with_name("own.csv"))
    for data, heading in ((path, "dme"), (plain, "dme"), (own, "Risk of macular edema")):
        specs = [RECIPE[0], DME.model_copy(update={"column": heading})]
        assert set(column(load_dataset(data, tasks=specs), "dme")) == {"false"}


def test_a_column_of_0_and_1_is_binary_even_beside_oedema_grades(table, caplog):
    path = table("dr,dme,Risk of macular edema", [(0, 0, 0), (2, 0, 1), (4, 1, 2)])
    assert column(labelled(path, specs=RECIPE), "dme") == ["false", "false", "true"]
    assert "1 counts as present, because no label is 2" in caplog.text
