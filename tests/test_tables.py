"""Tables: splitting and parsing, categories, files without a header, and a table as a network's inputs."""

import csv
import dataclasses
import io
import json

import numpy as np
import pytest

import gradloom as gl
from gradloom import nn
from gradloom.data import Encoding, Pipeline, read_table, read_table_like
from harness import run_python


@pytest.fixture
def write(tmp_path):
    def written(contents):
        (tmp_path / "t.csv").write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        return tmp_path / "t.csv"

    return written


def _lists(table):
    return {name: column.tolist() for name, column in table.items()}


@pytest.mark.parametrize("mark", ".,")
def test_numbers_are_those_that_python_reads_across_many_blocks(mark, write, rng, monkeypatch):
    monkeypatch.setattr("gradloom.data.delimited._BLOCK_BYTES", 1024)
    values = rng.normal(size=2000) * 10.0 ** rng.integers(-12, 12, 2000)
    texts = [format(x, rng.choice(["", "+.17e", ".0f", ".3f", ",.2f", "E"])) for x in values]
    texts[700::9] = ["nan"] * len(texts[700::9])
    names = [f"n{row // 7}\n{row % 2}" for row in range(2000)]
    swapped = {ord("."): ",", ord(","): "."} if mark == "," else {}
    rows = [f'{text.translate(swapped)};"{name}"\n' for text, name in zip(texts, names, strict=True)]
    rows[1500] = "\n \n;\n" + rows[1500].replace('"\n', '";;\n')
    table = read_table(write("x;name\n" + "".join(rows)))
    np.testing.assert_array_equal(table["x"], [float(text.replace(",", "")) for text in texts])
    assert table["name"].tolist() == [name.replace("\n", " ") for name in names]
    assert table.row_numbers.tolist() == [*range(2, 1502), *range(1505, 2005)]


def test_rarer_spellings_of_numbers(write):
    cells = {"+4": 4, "−.5": -0.5, "7.": 7, "\uff11\uff12": 12, "1'000.5": 1000.5, "\t2 ": 2, "1e-400": 0}
    assert read_table(write("x,y\n" + "".join(f"{cell},a\n" for cell in cells)))["x"].tolist() == [
        *cells.values()
    ]


@pytest.mark.parametrize("cell", ["inf", "0x10", "1_000", "1-2", "1e", "1.2.3", "12 34", "0 123"])
def test_what_is_no_plain_number_is_refused_however_late_it_comes(cell, write):
    with pytest.raises(ValueError, match=f"row 302, column 'x': '{cell}' is not a plain number"):
        read_table(write("x,y\n" + "1.5,a\n" * 300 + f"{cell},a\n"))


def test_typed_spaces_and_quotes_split_as_the_csv_module_does(write):
    text = 'a, b, c\nx, "p, q", "say ""hi"", ""ho"""\ny,  "two\nlines",a 5" nail,\nz, r, "s"'
    names, *rows = csv.reader(io.StringIO(text), skipinitialspace=True)
    expected = {name: [" ".join(row[n].split()) for row in rows] for n, name in enumerate(names)}
    assert _lists(read_table(write(text))) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('a,y\n1,x\n2,"x\n3,"y"\n4,x\n', "row 3: .*quote that is never closed"),
        ('a,y\n1,x\n2,"x', "row 3: .*quote that is never closed"),
        ("a,y\n1,x,\n2,x,3\n4\n5,x,\n", "row 3 has 3 cells, but the header has 2"),
        ('a,y\n\n1,"x\ny"\n' + "1,x\n" * 300 + "2\n", "row 304 has 1 cell, but the header has 2"),
    ],
)
def test_no_row_is_swallowed(text, message, write):
    with pytest.raises(ValueError, match=message):
        read_table(write(text))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("cell", ["°C", "É", "œuf à la crème", "€12 ±½"])
@pytest.mark.parametrize("plain_rows", [1, 60_000])
def test_a_single_accent_shows_the_encoding(encoding, cell, plain_rows, write):
    text = "a,y\n" + "1,x\n" * plain_rows + f"2,{cell}\n"
    assert read_table(write(text.encode(encoding)))["y"][-1] == cell


def test_arrow_is_loaded_only_to_read_a_table():
    script = "import sys, gradloom.cli; print({'pyarrow', 'chardet'} & set(sys.modules))"
    assert run_python(script).strip() == "set()"


@pytest.mark.parametrize(
    ("cells", "is_noted"),
    [
        (["<=50K", ">50K"], True),
        (["4wd", "fwd", "4wd"], False),
        (["1st", "2nd", "3rd", "?"], True),
        (["10-19", "20-29"], False),
        (["$5", "$10", "free"], True),
        ([f"{n}%" for n in range(20)], True),
    ],
)
def test_few_different_cells_without_a_plain_number_are_text(cells, is_noted, write):
    path = write("x,y\n" + "".join(f"1,{cell}\n" for cell in cells * 15))
    table = read_table(path)
    assert table["y"].tolist() == cells * 15
    assert ["may be amounts" in note for note in table.notes] == ([True] if is_noted else [])
    assert read_table(path, text="y").notes == []
    with pytest.raises(ValueError, match="row 2, column 'y'"):
        read_table(path, numbers="y")


def test_a_plain_number_among_amounts_is_still_refused(write):
    with pytest.raises(ValueError, match="row 2, column 'x': '5 kg' is not a plain number"):
        read_table(write("x,y\n5 kg,a\n6 kg,a\n7,a"))


IRISES = "6.1,8.71,iris\n5.1,5.1,rose\n4,,iris\n"


@pytest.mark.parametrize("options", [{}, {"expect": "iris"}, {"expect": "species"}])
def test_a_missing_header_is_refused_with_the_remedy(options, write):
    with pytest.raises(ValueError, match=r"'6.1', '8.71', 'iris'.*header=False \(--no-header\)"):
        read_table(write(IRISES), **options)


@pytest.mark.parametrize("text", ["country,2020,2021\nPeru,1,2\n", "6.1,iris\n5,rose\n", "red,yes\nred,no\n"])
def test_a_header_that_may_be_data_gets_a_note(text, write):
    table = read_table(write(text))
    assert len(table.row_numbers) == 1 and "header=False" in table.notes[0]
    assert read_table(write(text), header=True).notes == []


@pytest.mark.parametrize(
    ("text", "first"),
    [
        (IRISES, 1),
        ("\ufeff" + IRISES, 1),
        (IRISES.replace(",", ";").replace(".", ","), 1),
        (IRISES.replace("\n", ",\n"), 1),
        ("sep=,\n" + IRISES, 2),
        ("Flowers\n\n" + IRISES, 3),
    ],
)
def test_a_table_without_a_header_keeps_every_row(text, first, write):
    table = read_table(write(text), header=False)
    expected = {"1": [6.1, 5.1, 4], "2": [8.71, 5.1, np.nan], "3": ["iris", "rose", "iris"]}
    np.testing.assert_equal(_lists(table), expected)
    assert table.row_numbers.tolist() == [first, first + 1, first + 2]


def test_a_first_row_of_missing_cells_is_no_header(write):
    with pytest.raises(ValueError, match="row 1 has data where the columns' names should be"):
        read_table(write("NA,?\n5,6\n"))


def test_a_header_is_trusted_if_it_is_said_to_be_one(write):
    assert _lists(read_table(write("0,1\n5,6\n"), header=True)) == {"0": [5], "1": [6]}
    with pytest.raises(TypeError, match="header as True or False, got 0"):
        read_table(write("a,b\n5,6\n"), header=0)


def test_a_table_as_a_networks_inputs(write, mode):
    table = read_table(write("Size,Colour,Kind\n1,red,b\n3,Blue,a\n,red,b\n8,red,a\n"))
    encoding = gl.data.table_encoding(table, "kind")
    encoding = Encoding(**json.loads(json.dumps(dataclasses.asdict(encoding))))
    assert (encoding.classes, encoding.features, encoding.outputs) == (["a", "b"], (3,), 2)
    assert gl.data.table_targets(table, encoding).tolist() == [1, 0, 1, 0]
    features = mode(Pipeline(nn.Sequential(), encoding))
    sizes = (np.array([1, 3, 4, 8]) - 4) / np.std([1, 3, 8])
    expected = np.array([[0, 1, 0, 0], [1, 0, 1, 1], sizes]).T
    np.testing.assert_allclose(features(gl.data.table_inputs(table, encoding)), expected, atol=1e-6)
    assert table.notes == ["The training mean stands in for 1 missing cell, first in row 4, column 'Size'"]
    new = read_table_like(write("colour;size\nBLUE;4\n7;4"), encoding)
    np.testing.assert_allclose(
        features(gl.data.table_inputs(new, encoding)), [[1, 0, 0], [0, 0, 0]], atol=1e-6
    )
    assert "Training saw no '7', first in row 3" in new.notes[0]
    with pytest.raises(ValueError, match="expected texts in column 'Colour', as in training, got numbers"):
        gl.data.table_inputs(read_table(write("colour,size\n1,4")), encoding)


def test_targets_that_are_numbers_are_scaled_back(write):
    table = read_table(write("x,y\n1,10\n2,30\n"))
    encoding = gl.data.table_encoding(table, "y", task="numbers")
    assert gl.data.table_targets(table, encoding).tolist() == [[10], [30]]
    assert Pipeline(nn.Sequential(), encoding)(gl.data.table_inputs(table, encoding)).tolist() == [[10], [30]]
    with pytest.raises(ValueError, match="'classes' or 'numbers', got 'regression'"):
        gl.data.table_encoding(table, "y", task="regression")


def test_new_rows_without_a_header_cannot_shift_their_columns(write):
    table = read_table(write("1,2,3,4\n5,6,7,8\n"), header=False, ignore="4")
    encoding = gl.data.table_encoding(table, "1")
    assert gl.data.table_inputs(read_table_like(write(",2,3,4"), encoding), encoding).tolist() == [[2, 3]]
    for text in ("2,3,4", "2,3"):
        with pytest.raises(ValueError, match="must have no header and 4 columns"):
            read_table_like(write(text), encoding)
