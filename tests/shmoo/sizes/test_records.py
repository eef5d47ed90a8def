import pytest

from shmoo.sizes.size import Size


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *((text, 64) for text in ("64", "+64", "064", "64.", "64.0", "64,00", "\xa064 ", "6.4000000e+01")),
        *((text, 1024) for text in ("1024.000", "1 024", "1\u202f024", "1'024", "1,024.0", "1.024,00")),
        ("1e3", 1000),
        ("1.024E+03", 1024),
        ("1,048,576", 1048576),
    ],
)
def test_numbers(read, text, expected):
    assert read(f"N;C;H;W\n8;{text};7;5") == [Size(8, expected, 7, 5)]


@pytest.mark.parametrize(
    ("cause", "texts"),
    [
        ("is ambiguous", ["1,024", "1.024", "1.000", "64.000"]),
        ("is not a number", ["true", "NaN", "inf", "0x40", "64k", "6 4", "=8*8", "1.024.0", "²"]),
        ("is not positive", ["0", "-64", "0e999999999"]),
        ("is not a whole number", ["64.5", "0,5", "1e-999999999", "64.0000000000000000000000000000001"]),
        ("is past the limit of 68,719,476,736", ["68719476737", "1e999999999", "1e" + "9" * 30]),
    ],
)
def test_bad_numbers(refusal, cause, texts):
    for text in texts:
        assert refusal(f"N;C;H;W\n8;{text};7;5").startswith(f"line 2: C is {text!r}, which {cause}")


def test_long_value_is_cut_short_in_the_message(refusal):
    assert f"C is '{'9' * 40}...', which is past the limit" in refusal(f"N,C,H,W\n8,{'9' * 10**5},7,5")


def test_tensor_limits(read, refusal):
    assert read("N,C,H,W\n512,512,512,512") == [Size(512, 512, 512, 512)]
    assert refusal("N,C,H,W\n513,512,512,512").startswith("line 2: 513x512x512x512 has more than the limit")
    assert refusal("N,C,H,W\n1,64,1,1").startswith("line 2: batch norm in training needs more than one")
