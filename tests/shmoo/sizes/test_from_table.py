import pytest

from shmoo.sizes.size import Size

SIZES = [Size(8, 64, 7, 5), Size(32, 256, 14, 12)]
PLAIN = "N,C,H,W\n8,64,7,5\n32,256,14,12\n"
TABLES = {
    "plain": PLAIN,
    **{f"separator {mark!r}": PLAIN.replace(",", mark) for mark in ("\t", ";", "|", " ", "   ", " , ")},
    **{f"ending {end!r}": PLAIN.replace("\n", end) for end in ("\r", "\r\n", "\r\r\n", ",\n", "\n\n,,,\n")},
    "order and case": "w,h,C,n\n5,7,64,8\n12,14,256,32",
    "excel separator": "sep=;\n" + PLAIN.replace(",", ";"),
    "unusual separator": "sep=:\n" + PLAIN.replace(",", ":"),
    "title": '"Batch norm sizes; 2024\nFor batch 8, 16, 32, 64\n\n' + PLAIN,
    "title that names the columns": "Sizes in W H C N order\n" + PLAIN,
    "comments": '# W,H,C,N\nN,C,H,W\n8,64,7,5\n# 1,2,3,4\n// "x\n32,256,14,12',
    "numpy": "# N C H W\n8.0e+00 6.4e+01 7.0e+00 5.0e+00\n32 256 14 12",
    "row numbers": "#,N,C,H,W\n1,8,64,7,5\n2,32,256,14,12",
    "pandas index": ",N,C,H,W\n0,8,64,7,5\n1,32,256,14,12",
    "extra columns": 'N,C,H,W,"time\n(ms)",note,note\n8,64,7,5,0.5,"a\n1,2,3,4",\n32,256,14,12',
    "note in an unnamed column": "N,C,H,W,\n8,64,7,5,\n32,256,14,12,slow",
    "trailing separators": "N,C,H,W\n8,64,7,5,\n32,256,14,12,,",
    "quotes": '"N" , "C","H","W"\n"8", "64" ,"7","5"\n"","","",""\n32,256,14,12',
    "markdown": "| N | C | H | W |\n|--:|---|---|---|\n| 8 | 64 | 7 | 5 |\n| 32 | 256 | 14 | 12 |",
    "joined files": "\ufeffN,C,H,W\n8,64,7,5\n\ufeffC,N,W,H\n256,32,12,14\n\x1a",
}


@pytest.mark.parametrize("name", TABLES)
def test_tables(read, name):
    assert read(TABLES[name]) == SIZES


@pytest.mark.parametrize(
    ("text", "label"),
    [
        ("N, C, H, W, Label\n8, 64, 7, 5, first conv ", "first conv"),
        ('N, C, H, W, label\n8, 64, 7, 5, " a, ""b"""', ' a, "b"'),
        ('N C H W label\n8 64 7 5 "first conv"', "first conv"),
        ('label,N,C,H,W\n"#1",8,64,7,5', "#1"),
        ("label\tN\tC\tH\tW\n\t8\t64\t7\t5", ""),
        ("N,C,H,W,label\n8,64,7,5", ""),
    ],
)
def test_label_column(read, text, label):
    assert read(text) == [Size(8, 64, 7, 5, label)]


def test_repeats_are_kept(read):
    assert read(PLAIN + PLAIN) == SIZES + SIZES


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("8,64,7,5", "line 1: no header names N, C, H and W in the first 100 lines, which start with '8,64"),
        ("title\nN,C,H\n8,64,7", "line 2: missing W"),
        ("N,C,H,W,n\n8,64,7,5,9", "line 1: N is given twice, the second time as 'n'"),
        ("8,64,7,5\n" + PLAIN, "line 1: '8,64,7,5' looks like a size but is above the header"),
        ("N,C,H,W\r\r8,64,7", "line 3: '8,64,7' has 3 cell(s), but the header on line 1 has 4"),
        ("N,C,H,W\n8,1,024,7,5", "line 2: '8,1,024,7,5' has 5 cell(s)"),
        ("N,C,H,W,label\n8,1,024,7,5", "line 2: '1,024' is ambiguous"),
        ("N,C,H,W,label\n8,1,280,7,5,", "line 2: '1,280' is ambiguous"),
        ('N,C,H,W\n8,"1,024",7,5', "line 2: C is '1,024', which is ambiguous"),
        ("label N C H W uses\n8 64 7 5 3", "line 2: '8 64 7 5 3' has 5 cell(s)"),
        *(
            (f"{PLAIN}{cell},64,7,5", f"line 4: N is '{cell}'")
            for cell in ("#N/A", "#DIV/0!", "#NAME?", "###")
        ),
        ("N,C,H,W\n8,,7,5", "line 2: C is empty"),
        ('N,C,H,W,label\r\n8,64,7,5,"a\r\nb"\r\n8,x,7,5,c', "line 4: C is 'x'"),
        ('N,C,H,W,label\n8,64,7,5,"a\n8,64,7,5,b', "line 2: the quote in '\"a' is not closed"),
        ('N,C,H,W,label\n8,64,7,5,"a\n8,64,7,5,"b"', "line 2: the quote in '\"a' is not closed"),
        ("label,N,C,H,W\n#1,8,64,7,5", "line 2: '#1,8,64,7,5' is ambiguous"),
        ("N,C,H,W,label\n8,64,7,5,a\n1,2,3,4,b\n9,66,10,9,Total", "line 4: 9x66x10x9 is the total"),
    ],
)
def test_bad_tables(refusal, text, message):
    assert refusal(text).startswith(message)
