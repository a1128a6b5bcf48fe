"""`gl.data`: batches, splits, arrays, images and tables."""

import csv
import io
import threading
import zipfile
from collections import Counter

import numpy as np
import pytest
import scipy.stats
import torch
from PIL import Image

import gradloom as gl
from gradloom import nn, optim
from gradloom.data import Batches, Rows, prefetch, read_arrays, read_images, read_table, split
from gradloom.data.shuffling import Shuffle


@pytest.mark.parametrize("count", [0, 1, 5, 2**16 + 1, 300_001])
def test_a_shuffle_is_a_permutation(count):
    assert np.array_equal(np.sort(Shuffle(count, 7)(np.arange(count))), np.arange(count))


def test_a_long_shuffle_is_even_and_unrelated_from_place_to_place():
    count = 10**12
    rows = Shuffle(count, 0)(np.arange(50_000))
    for bins in (rows * 10 // count, rows % 10):
        assert (
            scipy.stats.chisquare(list(Counter((bins[::2] * 10 + bins[1::2]).tolist()).values())).pvalue
            > 1e-3
        )


def _order(batches):
    return np.concat([batch[0] for batch in batches]).tolist()


def test_a_seed_gives_each_pass_its_own_order_and_any_start():
    first, second = (Batches((np.arange(20),), 6, shuffle=True, seed=0, prefetch=n) for n in (0, 2))
    passes = [_order(first), _order(first)]
    assert passes == [_order(second), _order(second)] and passes[0] != passes[1]
    assert sorted(passes[0]) == list(range(20)) and _order(first.epoch(1, start=2)) == passes[1][12:]


@pytest.fixture
def mapped(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(200.0).reshape(100, 2))
    return lambda mode="r": np.load(tmp_path / "x.npy", mode)


def test_a_split_keeps_rows_together_and_leaves_a_mapped_array_on_disk(mapped):
    data = {"x": mapped(), "y": np.arange(100), "z": [np.zeros(n + 1) for n in range(100)]}
    parts = split(data, 0.25, seed=3)
    assert [len(part["y"]) for part in parts] == [75, 25] and isinstance(parts[0]["x"], Rows)
    assert sorted([*parts[0]["y"], *parts[1]["y"]]) == list(range(100))
    for part, again in zip(parts, split(data, 0.25, seed=3), strict=True):
        assert part["x"][:][:, 0].tolist() == (2 * part["y"]).tolist() == (2 * again["y"]).tolist()
        assert part["z"][:].lengths.tolist() == (part["y"] + 1).tolist()
    with pytest.raises(ValueError, match="fraction between 0 and 1"):
        split(data, 25)


@pytest.mark.parametrize("mode", ["r+", "c"])
def test_releasing_a_mapped_arrays_pages_loses_no_write(mapped, mode):
    x = mapped(mode)
    x[:] = 7
    for _ in range(2):
        assert all((batch[0] == 7).all() for batch in Batches((x[10:],), 30, shuffle=True))


def test_fit_takes_every_kind_of_data_alike(mapped):
    x, y = np.array(mapped()), np.arange(100) % 2
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.tensor(x), torch.tensor(y)), 32)
    kinds = [(x, y), (mapped(), y), (Rows(100, lambda rows: x[rows] / 2).map(lambda b: 2 * b), y), loader]
    histories = []
    for data in [*kinds, prefetch(loader), Batches((x, y), 32, prefetch=3)]:
        gl.seed(0)
        model = nn.Linear(2, 2)
        histories.append(
            gl.fit(model, nn.cross_entropy, optim.Adam(model), data, epochs=2, shuffle=False, progress=False)
        )
    assert all(history == histories[0] for history in histories)


def test_prefetching_passes_errors_on_in_order_and_leaves_no_thread():
    before, items = threading.active_count(), iter(prefetch(6 // n for n in [3, 2, 0, 1]))
    assert (next(items), next(items)) == (2, 3)
    with pytest.raises(ZeroDivisionError):
        next(items)
    next(iter(prefetch(range(10**9))))
    assert threading.active_count() == before
    with pytest.raises(ValueError, match="prefetch of 0 or more"):
        Batches(np.arange(3), prefetch=-1)


def test_arrays(tmp_path, mapped):
    np.savez_compressed(tmp_path / "both.npz", x=np.eye(2), y=["a", "b"])
    assert {name: x.tolist() for name, x in read_arrays(tmp_path / "both.npz").items()} == {
        "x": [[1, 0], [0, 1]],
        "y": ["a", "b"],
    }
    assert isinstance(read_arrays(tmp_path / "x.npy")["x"], np.memmap)
    np.savez(tmp_path / "objects.npz", x=np.array([{}]))
    contents = (tmp_path / "x.npy").read_bytes()
    with zipfile.ZipFile(tmp_path / "claim.npz", "w") as archive:
        archive.writestr("x.npy", contents.replace(b"(100, 2), }        ", b"(10000000000, 2), }"))
    cuts = {"cut.npy": contents[:-1], "cut.npz": (tmp_path / "both.npz").read_bytes()[:-30], "empty.npy": b""}
    for name, cut in cuts.items():
        (tmp_path / name).write_bytes(cut)
    for name in ("objects.npz", "claim.npz", *cuts):
        with pytest.raises(ValueError, match=f"{name}: is damaged, or holds Python objects"):
            read_arrays(tmp_path / name)


def test_images_of_every_mode(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 3  # upside down
    for name in ("b/deeper", "a", ".git"):
        (tmp_path / name).mkdir(parents=True)
    Image.fromarray(np.full((4, 6), 13107, np.uint16)).save(tmp_path / "a" / "wide.PNG")
    Image.new("LA", (6, 4), (0, 0)).save(tmp_path / "b" / "deeper" / "clear.png")
    Image.fromarray(np.uint8([[255] * 6] + [[0] * 6] * 3)).save(tmp_path / "b" / "turned.png", exif=exif)
    for name in ("a/._wide.png", "a/Thumbs.db"):
        (tmp_path / name).write_text("no image")
    found = read_images(tmp_path)
    assert (found.classes, found.labels.tolist(), found.shape) == (["a", "b"], [0, 1, 1], (1, 4, 6))
    np.testing.assert_allclose(found.images[:][:, 0, :, 0], [[0.2] * 4, [1] * 4, [0, 0, 0, 1]])
    Image.new("RGB", (90, 70), "red").save(tmp_path / "a" / "red.bmp")
    assert read_images(tmp_path).images[0].mean((1, 2)).tolist() == [1, 0, 0]
    (tmp_path / "a" / "bad.jpg").write_text("no image")
    with pytest.raises(ValueError, match=r"bad\.jpg: cannot be read as an image"):
        read_images(tmp_path)


ROWS = [
    ["Length", "Mass", "Island", "Species"],
    ["39.1", "3750", "Torø", "Adélie"],
    ["-0.25", "1206.5", "Dream, east", "Gentoo"],
    ["1.234", "", "Torø", "Adélie"],
]
CLEAN = {
    "length": [39.1, -0.25, 1.234],
    "mass": [3750, 1206.5, np.nan],
    "island": ["Torø", "Dream, east", "Torø"],
    "species": ["Adélie", "Gentoo", "Adélie"],
}


def _text(rows=ROWS, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


_COMMAS = [[cell.replace(".", ",") for cell in row] for row in ROWS]
VARIANTS = {
    "clean": _text(),
    "tabs": _text(delimiter="\t"),
    "semicolons": _text(delimiter=";"),
    "decimal commas": _text(_COMMAS, delimiter=";"),
    "quoted decimal commas": _text(_COMMAS),
    "thousands": _text(_COMMAS, delimiter=";").replace("3750", "3.750").replace("1206", "1\xa0206"),
    "quoted thousands": _text().replace("3750", '"3,750"'),
    "byte-order mark": _text().encode("utf-8-sig"),
    "utf-16": _text(delimiter="\t").encode("utf-16"),
    "utf-16 without a mark": _text().encode("utf-16-be"),
    "windows-1252": _text(lineterminator="\r\n").encode("cp1252"),
    "carriage returns": _text(lineterminator="\r"),
    "a title": "Species\nPenguins, as counted; by island\n\n" + _text(),
    "a padded title": _text([["Penguins", "", "", ""], [""] * 4, *ROWS], delimiter=";"),
    "excel's first line": "sep=;\n" + _text(delimiter=";"),
    "empty rows": _text([ROWS[0], [], ROWS[1], [" "], [""] * 4, *ROWS[2:], [""] * 4]),
    "an index and a last separator": _text([[str(n or ""), *row, ""] for n, row in enumerate(ROWS)]),
    "spaces and case": _text(
        [
            [f" {name.upper()} " for name in ROWS[0]],
            *ROWS[1:3],
            [" 1.234", " NA", "TORØ ", "ade\u0301lie"],
        ]
    ).replace("TORØ", "Torø"),
    "other order": _text([row[::-1] for row in ROWS], quoting=csv.QUOTE_ALL),
    "a typographic minus": _text().replace("-", "−"),
}


def _read(tmp_path, contents, **options):
    (tmp_path / "t.csv").write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return read_table(tmp_path / "t.csv", **options)


@pytest.mark.parametrize("expect", [(), "species"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_table_as_people_save_it_gives_the_clean_one(variant, expect, tmp_path):
    table = _read(tmp_path, VARIANTS[variant], expect=expect)
    assert len(table) == len(CLEAN)
    for name, column in CLEAN.items():
        found = [x.casefold() if isinstance(x, str) else x for x in table[name].tolist()]
        np.testing.assert_array_equal(found, [x.casefold() if isinstance(x, str) else x for x in column])


REFUSED = {
    "row 3, column 'a': 'about 5' is not a plain number": "a,y\n1,x\nabout 5,x\n2,x",
    "row 2, column 'a': '12%' is not a plain number": "a,y\n" + "".join(f"{n}%,x\n" for n in range(12, 33)),
    "row 2, column 'a': '2024-01-02' is not a plain number": "a,y\n"
    + "".join(f"2024-01-{n:02},x\n" for n in range(2, 23)),
    "row 3, column 'a': '#DIV/0!'": "a,y\n1,x\n#DIV/0!,x",
    "row 2, column 'a': '1,234' could be 1234 or 1.234": "a;y\n1,234;x\n7;x",
    "row 2, column 'a': '1.234' could be 1.234 or 1234": "a;y\n1.234;x\n7;x",
    "row 4, column 'a': '2,5' is not written with a decimal point": "a;y\n1.5;x\n3.5;x\n2,5;x",
    "row 2, column 'a': '1e400' is too large": "a,y\n1e400,x",
    "row 2 has 3 cells, but the header has 2": "a,y\n1,5,x\n2,5,x",
    "row 3 has 1 cell, but the header has 2": "a,y\n1,x\n2",
    "quote that is never closed": 'a,y\n1,"x\n2,x\n3,x\n',
    "row of units": "a,b,y\n-,-,\n1,2,x",
    "2 columns called 'a'": "a,A,y\n1,2,x",
    "has no column 'y'; its header seems to be 'a', 'b'": "a,b\n1,2",
    "no rows below it": "a,y\n",
    "is empty": "\n",
    "is a workbook": b"PK\x03\x04",
    "is not text": b"a,y\n\x81\x8d,x",
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_could_be_misread_is_refused_with_its_place(message, tmp_path):
    with pytest.raises(ValueError) as caught:
        _read(tmp_path, REFUSED[message], expect="y")
    assert message in str(caught.value) and "t.csv: " in str(caught.value)


def test_options_settle_what_is_open_and_notes_say_what_was_done(tmp_path):
    table = _read(
        tmp_path,
        "Title\na;b;c;y\n1.234;1st;5 kg;Yes\n7;2nd;6 kg;yes\n8;1st;;yes",
        decimal=",",
        text="b",
        ignore="c",
    )
    assert {name: x.tolist() for name, x in table.items()} == {
        "a": [1234, 7, 8],
        "b": ["1st", "2nd", "1st"],
        "y": ["yes"] * 3,
    }
    assert table.notes == [
        "Skipped 1 row above the header, which is row 2",
        "In column 'y', read 'Yes' as 'yes' (--verbatim keeps them apart)",
    ]
    assert _read(tmp_path, "a\n1,5\n2,25", numbers="a")["a"].tolist() == [1.5, 2.25]


def test_an_assumed_decimal_mark_gets_a_note(tmp_path):
    table = _read(tmp_path, "a,y\n1.234,x\n7,x")
    assert (table["a"][0], table.decimal) == (1.234, ".") and "assumed a decimal point" in table.notes[0]
    assert _read(tmp_path, "a,y\n1.234,x\n7,x", usual_decimal=",")["a"][0] == 1234
    table = _read(tmp_path, "a,b\n1.234,0.5", usual_decimal=",")
    assert (table["a"][0], table.notes) == (1.234, [])


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("a,b\nx,y\np,q,r\ns,t,u", "row 3 has 3 cells, but the header has 2"),
        ("a,b\nx,y\nx,y\np,q,r,s,t", "row 4 has 5 cells, but the header has 2"),
        ('"a"\t"b"\n"one"\t1\tx\n"two"\t2\ty', "row.names=FALSE"),
        ("a\none,1\ntwo,2", "row 2 could be the header or data"),
    ],
)
def test_a_row_of_data_is_not_taken_for_the_header(contents, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        _read(tmp_path, contents)


def test_a_row_of_totals_is_skipped_only_if_it_adds_up(tmp_path):
    table = _read(tmp_path, "year;sales\n2023;1,5\n2024;2\nTotal:;3,5")
    assert table["year"].tolist() == [2023, 2024] and table.notes == ["Skipped row 4, which holds the totals"]
    table = _read(tmp_path, "brand,price\nShell,1.5\nEsso,2\nTotal,1.7")
    assert len(table["price"]) == 3 and "Read row 4 as data" in table.notes[0]


def test_a_first_row_may_lack_its_numbers(tmp_path):
    assert np.isnan(_read(tmp_path, "a,b,y\nNA,NA,x\n1,2,x")["a"][0])
    assert np.isnan(_read(tmp_path, "a,b,y\n-,-,x\n1,2,x", numbers=["a", "b"])["a"][0])


def test_images_of_rarer_formats_are_read_or_refused(tmp_path):
    (tmp_path / "a").mkdir()
    Image.new("RGB", (8, 8)).save(tmp_path / "a" / "1.jfif")
    Image.new("RGB", (8, 8)).save(tmp_path / "a" / "2.avif")
    assert read_images(tmp_path).images[:].shape == (2, 3, 8, 8)
    (tmp_path / "a" / "3.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    with pytest.raises(ValueError, match=r"3\.HEIC: cannot be read.*PNG or JPEG"):
        read_images(tmp_path)


def test_predict_takes_iterables_of_batches(rng):
    model, x, y = nn.Linear(2, 3), rng.normal(size=(10, 2)), np.arange(10)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.tensor(x), torch.tensor(y)), 4)
    for data in (loader, prefetch(loader), Batches((x,), 4), list(Batches((x, y), 4)), iter([x[:4], x[4:]])):
        np.testing.assert_allclose(gl.predict(model, data), gl.predict(model, x), atol=1e-6)
    refused = {"shuffle": Batches((x,), shuffle=True), "no batches": iter([]), "3 parts": [(x, x, y)]}
    for message, data in refused.items():
        with pytest.raises(ValueError, match=message):
            gl.predict(model, data)


def test_the_size_of_images_is_theirs_when_upright(tmp_path):
    upright, exif = np.arange(15, dtype=np.uint8).reshape(5, 3), Image.Exif()
    exif[274] = 6
    (tmp_path / "a").mkdir()
    Image.fromarray(upright).save(tmp_path / "a" / "plain.png")
    Image.fromarray(np.rot90(upright)).save(tmp_path / "a" / "turned.png", exif=exif)
    np.testing.assert_allclose(read_images(tmp_path).images[np.arange(2)] * 255, [[upright]] * 2, atol=1e-4)
