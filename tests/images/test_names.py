from datetime import date

import pytest
from hypothesis import given
from hypothesis import strategies as st

from retifuse.errors import RetifuseError
from retifuse.images.names import compile_pattern, identify

FORMS = """
CNV-1016042-3.jpeg                  1016042 -
10_left.jpeg                        10 left
train/0/10_right_2.jpg              10 right
10_left (2).jpg                     10 left
12345678_left.jpg                   12345678 left
Patient001_L.jpg                    Patient001 left
patient_7_right_eye.png             patient_7 right
RX-0042 O.D..png                    RX-0042 right
17_OD.jpg                           17 right
17OD.jpg                            17 right
17-os-2.png                         17 left
17_fundus_LE_macula.png             17 left
17_20240131_OD.jpg                  17 right 20240131
17_OS_2024-01-31.jpg                17 left 20240131
P1/OD.jpg                           P1 right
C:\\scans\\P1\\OS_2.jpg                P1 left
P7/1_OD.jpg                         P7 right
P1/fundus_left.png                  P1 left
P1/2024-01-31/OD.jpg                P1 right 20240131
P1/240131_OD.jpg                    P1 right
P2/310124_OS.jpg                    P2 left
P17/0017_OD.jpg                     0017 right
P17/001700_OD.jpg                   - right
P1/fundus/240131_OD.jpg             - right
P2/fundus/1_OD.jpg                  - right
1042/5555_OD.jpg                    - right
RX-101/10_OD.jpg                    - right
12/240131_OD.jpg                    - right
1042/001042_OD.jpg                  001042 right
train/240131_OD.jpg                 240131 right
cls0/10_left.jpeg                   10 left
448/10_left.jpeg                    10 left
P1/OS/003.png                       P1 left
clinic/1042/left.png                1042 left
1234567_21015_0_0.png               1234567 left
1234567_21016_1_0.png               1234567 right
1234567_21017_0_0/slice_64.png      1234567 left
1234567_21018_0_0_64.png            1234567 right
20240131_OD.jpg                     - right 20240131
20240131_left.jpg                   - left 20240131
20240131_101500_OD.jpg              - right 20240131
31012024_OD.jpg                     - right
31-01-2024_OD.jpg                   - right
2024/01/31/OD.jpg                   - right
image_L.jpg                         - left
image1_L.jpg                        - left
fundus_left.png                     - left
scan_R.png                          - right
IMG_1234_R.jpg                      - right
DSC01234_R.jpg                      - right
OD_17.jpg                           - right
3_left_P0.png                       - left
train/OD.jpg                        - right
NORMAL/left.png                     - left
train/2/left.png                    - left
R2/left.png                         - left
fold1/left.png                      - left
P1/V2/OD.jpg                        - right
P1/OS/OD.jpg                        P1 -
17_OD_OS.jpg                        - -
17_R2.jpg                           - -
Le_Van_An.jpg                       - -
17_top_left.png                     - -
IDRiD_001.jpg                       - -
left/17.jpg                         - -
"""


@pytest.mark.parametrize("line", FORMS.strip().splitlines())
def test_the_common_forms(line):
    path, fields = line[:36].strip(), [*line[36:].split(), "-"][:3]
    assert identify(path) == tuple("" if field == "-" else field for field in fields)


@pytest.mark.parametrize(
    ("pattern", "path", "identity"),
    [
        ("{patient}_{eye}", "a/van_Dijk_OS.jpg", ("van_Dijk", "left", "")),
        ("{patient}/{date}/{eye}_*", "x/Ann/2024-01-31/R_7.png", ("Ann", "right", "20240131")),
        ("{patient}/{date}/{eye}_*", "x\\Ann\\20241345\\R_7.png", ("Ann", "right", "")),
        ("{patient}/{patient}_{eye}", "A/A_L.png", ("A", "left", "")),
        ("{patient}/{patient}_{eye}", "A/B_L.png", ("", "", "")),
        ("{patient}_*", "A_b_c", ("A", "", "")),
        ("({patient})+{eye}", "(7)+left_eye.png", ("7", "left", "")),
        ("{patient}{eye}", "17L.png", ("17", "left", "")),
        ("{patient}{eye}", "normal.png", ("", "", "")),
        ("{patient}_{eye}*", "17_retina.png", ("", "", "")),
        ("{patient}_{eye}", "anonymous_OD.png", ("", "right", "")),
        ("{patient}-{eye}", "17_OD.png", ("", "", "")),
    ],
)
def test_a_pattern_alone_decides(pattern, path, identity):
    assert identify(path, compile_pattern(pattern)) == identity


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("", "no field"),
        ("{id}_{eye}", "only fields"),
        ("{patient_{eye}", "only fields"),
        ("{patient}*", "between"),
        ("{patient}_{eye}.jpg", "extension"),
    ],
)
def test_a_bad_pattern_gives_the_cause_and_an_example(pattern, cause):
    with pytest.raises(RetifuseError, match=f"{cause}.*such as"):
        compile_pattern(pattern)


@given(st.dates(date(1950, 1, 1), date(2099, 1, 1)), st.sampled_from(["", "-", "_", "."]))
def test_a_date_is_never_a_patient(day, gap):
    for order in ("Ymd", "dmY", "mdY"):
        text = day.strftime(gap.join(f"%{part}" for part in order))
        assert identify(f"{text}_OD.jpg")[:2] == identify(f"{text}/OD.jpg")[:2] == ("", "right")


@given(st.text("P017_-./ LRodsé(", max_size=30))
def test_a_patient_is_always_part_of_the_path(path):
    assert identify(path).patient in path


@pytest.mark.parametrize(
    ("path", "patient"),
    [("1234/1_OD.jpg", ""), ("1234/02_OD.jpg", ""), ("007/7_OD.jpg", "7"), ("600/10_OD.jpg", "10")],
)
def test_a_counter_in_a_patients_folder_is_no_patient(path, patient):
    assert identify(path)[:2] == (patient, "right")
