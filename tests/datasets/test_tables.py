import csv
import io
from contextlib import suppress
from datetime import date

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from loading import touch

from retifuse.datasets import tables
from retifuse.datasets.cells import Table
from retifuse.datasets.dates import UnclearDateError, parse_dates
from retifuse.datasets.headings import WantedColumns as Columns
from retifuse.datasets.loader import load_dataset
from retifuse.errors import RetifuseError

cells = st.text("ab01 ,;\"'é眼.-", min_size=1, max_size=8).map(str.strip)
cells = cells.filter(lambda cell: cell not in ("", '"', "''", '-"-'))  # ditto marks
records = st.lists(st.tuples(cells, cells, cells), min_size=1, max_size=6)


def read_table(path, columns):
    return tables.read_table(Table(path), columns).rows


def values(rows):
    return [(row.image, row.label, row.patient) for row in rows]


@given(
    records=records,
    separator=st.sampled_from(",;\t"),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    order=st.permutations(range(4)),
    above=st.sampled_from([[], [["Clinic export, 2026; final"], []]]),
    heading=st.sampled_from([str.lower, str.upper, " {} ".format]),
)
def test_every_dialect_gives_the_same_rows(
    tmp_path_factory, records, separator, line_end, quoting, encoding, order, above, heading
):
    lines = [[*map(heading, ["image", "label", "patient", "notes"])]]
    lines += [[*record, "seen; twice, no change"] for record in records] + [[""] * 4]
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, lineterminator=line_end, quoting=quoting)
    writer.writerows(above + [[line[at] for at in order] for line in lines])
    path = tmp_path_factory.mktemp("table") / "labels.csv"
    path.write_bytes(text.getvalue().encode(encoding))
    rows = read_table(path, Columns())
    assert values(rows) == records
    assert rows[0].number == len(above) + 2


@given(
    st.binary(max_size=200),
    st.sampled_from(["", "image,label\n"]),
    st.sampled_from(["csv", "xlsx", "xls", "ods"]),
)
def test_any_bytes_give_rows_or_a_message_with_the_file(tmp_path_factory, junk, header, suffix):
    path = tmp_path_factory.mktemp("junk") / f"labels.{suffix}"
    path.write_bytes(header.encode() + junk)
    try:
        outcome = [row.number > 1 for row in read_table(path, Columns())]
    except RetifuseError as error:
        outcome = [str(path) in str(error)]
    assert all(outcome)


def test_a_workbook_gives_the_files_whose_zeros_it_shows(tmp_path):
    touch(tmp_path, "images/007.png", "images/008.png")
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet("grades")
    for line in (["Image", "Label", "Patient ID"], [7, 2.0, "0042"], [None], ["008", 0, 43]):
        sheet.append(line)
    sheet["A2"].number_format = "000"
    book.save(tmp_path / "a.xlsx")
    cases = load_dataset(tmp_path / "a.xlsx").cases
    assert [(case.path.stem, case.label, case.patient, case.row) for case in cases] == [
        ("007", "2", "0042", "a.xlsx row 2"),
        ("008", "0", "43", "a.xlsx row 4"),
    ]


def test_a_patient_id_merged_across_both_eyes_belongs_to_both(tmp_path):
    book = openpyxl.Workbook()
    for line in (["image", "label", "patient"], ["l", 0, "P1"], ["r", 1], ["other", 0]):
        book.active.append(line)
    book.active.merge_cells("C2:C3")
    book.save(tmp_path / "a.xlsx")
    assert [row.patient for row in read_table(tmp_path / "a.xlsx", Columns())] == ["P1", "P1", ""]


@pytest.mark.parametrize(("cell", "split"), [("Test", "Test"), ("clinic B", "")])
def test_a_column_called_set_is_a_split_only_if_it_holds_splits(tmp_path, cell, split):
    (tmp_path / "a.csv").write_text(f"image,label,set\na,1,{cell}\n")
    assert read_table(tmp_path / "a.csv", Columns())[0].split == split


def test_columns_can_be_named(tmp_path):
    (tmp_path / "a.tsv").write_text("Bild\tBefund\tlabel\tNr\na\tDME\tx\t01\n")
    columns = Columns(image="bild", label="Befund", patient="Nr")
    assert values(read_table(tmp_path / "a.tsv", columns)) == [("a", "DME", "01")]


@pytest.mark.parametrize(
    ("encoding", "name"),
    [
        ("cp1252", "sévère"),
        ("cp1252", "João Muñoz"),
        ("cp1251", "Иванов Пётр"),
        ("cp932", "山田太郎"),
        ("gb18030", "糖尿病视网膜病变"),
        ("utf-16-le", "Müller"),
        ("utf-8", "眼é"),
    ],
)
def test_the_encodings_that_spreadsheets_save(tmp_path, encoding, name):
    text = "image;label\r\n" + "".join(f"img{at:02}.jpg;{name}\r\n" for at in range(20))
    (tmp_path / "a.csv").write_bytes(text.encode(encoding))
    assert [row.label for row in read_table(tmp_path / "a.csv", Columns())] == 20 * [name]


def test_a_workbook_with_far_cells_is_read_or_refused(tmp_path):
    book = openpyxl.Workbook()
    for line in (["image", "label"], ["a", 1]):
        book.active.append(line)
    book.active["XFD1048576"].font = openpyxl.styles.Font(bold=True)
    book.save(tmp_path / "a.xlsx")
    assert values(read_table(tmp_path / "a.xlsx", Columns())) == [("a", "1", "")]
    book.active["XFD1048576"] = "stray"
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(RetifuseError, match="far outside the table"):
        read_table(tmp_path / "a.xlsx", Columns())


@pytest.mark.parametrize(
    ("content", "columns", "cause"),
    [
        (b"", {}, "empty"),
        (b"picture,finding\na,1", {}, "found: picture, finding.*--image-column"),
        (b"image,label\na,1", {"patient": "mrn"}, "no column 'mrn'"),
        (b"image,label,label\na,1,2", {}, "two columns"),
        (b"image,grade,diagnosis\na,1,2", {}, "--label-column"),
        (b'image,label,notes\na,1,"oops\nb,2,\nc,0,\n', {}, "row 2 has a stray or unclosed quote"),
        (b"image,diagnosis,dr\na,T1DM,2", {}, "'diagnosis' or 'dr'.*--label-column"),
        (b"image,eye,RE grade,LE grade,grade\na,R,0,2,2", {}, "--label-column"),
        (b"image,RE grade,LE grade\na,0,2", {}, "--label-column"),
        (b"RE photo,RE ETDRS,LE photo,LE ETDRS,Grade\na,0,b,2,2", {}, "without the eye"),
        (b"RE photo,LE photo,Diagnosis\na,b,2", {}, "--label-column"),
    ],
)
def test_what_is_ambiguous_names_its_cause(tmp_path, content, columns, cause):
    (tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(RetifuseError, match=cause):
        read_table(tmp_path / "a.csv", Columns(**columns))


@given(
    st.lists(st.dates(date(1970, 1, 1), date(2060, 1, 1)), min_size=1, max_size=3),
    st.sampled_from(["%d/%m/%Y", "%m/%d/%Y", "%d.%m.%y", "%m-%d-%y", "%y-%m-%d", "%d-%b-%Y"]),
)
def test_a_date_is_read_rightly_or_not_at_all(days, form):
    meant = {day.strftime(form): f"{day:%Y%m%d}" for day in days}
    with suppress(UnclearDateError):
        assert parse_dates(meant) == meant
    order = "/".join(2 * letter for letter in form.casefold().replace("b", "m")[1::3])
    assert parse_dates(meant, f"date ({order})") == meant
