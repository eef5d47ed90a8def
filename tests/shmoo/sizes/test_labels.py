import csv
import io

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from shmoo.sizes.labels import text_cell
from shmoo.sizes.size import Size


@pytest.mark.parametrize("label", ["=1+1", "+1", "-x", "@SUM(A1)", "\tx", "\rx", "'=1+1"])
def test_formulas_get_an_apostrophe(label):
    assert text_cell(label) == "'" + label


@pytest.mark.parametrize("label", ["", "stem", "007", "a=b", "'tis"])
def test_other_labels_are_unchanged(label):
    assert text_cell(label) == label


@pytest.mark.parametrize("label", ["007", "1e3", "NA", "=1+1", "64.0", "'tis", '3" disc', "#1"])
def test_labels_stay_text(read, label):
    assert read(f"N,C,H,W,label\n8,64,7,5,{label}") == [Size(8, 64, 7, 5, label)]


@settings(derandomize=True, max_examples=300, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.text("'=+-@\t\r\n \",;|#NCHW07é\u2028", max_size=12), min_size=1, max_size=4))
@example(["x\nN;C;H;W\n1;2;3;4", "N C H W", "total"])
def test_exported_labels_read_back(read, labels):
    sizes = [Size(8, 256, 7, 5, label) for label in labels]
    exported = io.StringIO()
    csv.writer(exported).writerows([[*"NCHW", "label"], *([*s.shape, text_cell(s.label)] for s in sizes)])
    assert read(exported.getvalue()) == sizes
