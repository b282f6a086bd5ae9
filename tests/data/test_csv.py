import gzip
import re
from contextlib import closing

import pandas as pd
import pyarrow as pa
import pytest

from cerebro.data.sources import csv_header, csv_rows
from cerebro.data.sources.opening import open_rows
from cerebro.data.sources.source import ColumnRequest
from cerebro.errors import DataError

CLEAN = "Light,room name,n\n1.5,café,1\n-1200.25,NA,2\nNA,hall,3\n"
EXPECTED = {"Light": [1.5, -1200.25, None], "room name": ["café", None, "hall"], "n": [1, 2, 3]}
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def read(store, tmp_path):
    def read(content, required=tuple(EXPECTED), text=()):
        path = tmp_path / "table.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        with closing(open_rows(store, path, ColumnRequest(required, not required), text)) as rows:
            return pa.concat_tables(rows.tables()).to_pydict()

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.rstrip(),
        *(CLEAN.replace(",", separator) for separator in (";", "\t", "|", " , ")),
        *(CLEAN.replace("\n", ending) for ending in ("\r\n", "\r", "\n\n", ",\n", "\n,,\n")),
        *(CLEAN.encode(name) for name in ("utf-8-sig", "cp1252", "utf-16", "utf-16-le", "utf-32")),
        gzip.compress(CLEAN.encode(), mtime=0),
        GERMAN,
        GERMAN.replace("1200", "1.200"),
        GERMAN.replace("1200", "1\u202f200").replace("-", "\u2212"),
        f"sep=;\n{GERMAN}",
        CLEAN.replace("-1200.25", '"-1,200.25"'),
        CLEAN.replace("1.5", '"1,5"').replace("-1200.25", '"-1200,25"'),
        CLEAN.replace("1.5", "+15E-1").replace("\nNA", "\n#DIV/0!"),
        f"Sensor report\nExported, by hand\n\n{CLEAN}",
        f"Sensor report,,\n,,\n{CLEAN}",
        CLEAN.replace("Light,room name,n", " LIGHT ,Room_Name,N"),
        CLEAN.replace("\nNA", "\nLight,room name,n\nNA"),
        '"Light","room name","n"\n"1",1.5,"café",1\n"2",-1200.25,NA,2\n"3",NA,"hall",3\n',
        '"","Light","room name","n"\n"1",1.5,"café",1\n"2",-1200.25,NA,2\n"3",NA,"hall",3\n',
        "Light,room name,n\n1.5,café,1,\n-1200.25,NA,2,\nNA,hall,3,\n",
    ],
)
def test_a_file_as_people_save_it_reads_as_the_clean_one(read, content):
    assert read(content) == EXPECTED


def test_the_header_is_found_without_knowing_its_names(read):
    assert read(f"Sensor report;;\nMay 2026\n\n{GERMAN}", required=()) == EXPECTED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "table is empty"),
        ("1,2,3\n4,5,6\n", "starts with numbers, not names"),
        (CLEAN.replace("Light", "Lihgt"), 'no column "Light". Did you mean "Lihgt"'),
        (
            CLEAN.replace("n\n", "n,n\n", 1).replace("\n", ",0\n").replace("n,0", "n"),
            "several columns",
        ),
        (CLEAN + "Source: a survey\n", "Line 5 .* has 1 field.*Source: a survey"),
        (CLEAN.replace("café", "a,b"), "Line 2 .* has 4 field"),
        (CLEAN.replace("café", '"café'), "Line 2 .* quote that is not closed"),
        (CLEAN + "Total,,6\n", "Line 5 .* row of totals"),
        (CLEAN.replace("\nNA", "\nSubtotal,,3\nNA"), "Line 4 .* row of totals"),
        ("Light,room name,n\n0,5,a,1\n1,5,b,2\n", "header .* has 3 names, but its rows have 4"),
        ("Light\troom name\tn\n1.250\ta\t1\n", "such as 1.250, and nothing shows"),
        ("ham\tHello\nspam\tWin\n", "needs a header above them.*names=.*pass the DataFrame"),
        ("Light,room name,n\n1,5,a,1\n1,7,b,2\n", "header .* has 3 names, but its rows have 4"),
        ("Light;room name;n\n1,250;a;1\n2,500;b;2\n", "such as 1,250, and nothing shows"),
        ("Light;room name;n\n1.250;a;1\n2.500;b;2\n", "such as 1.250, and nothing shows"),
        (b"PK\x03\x04....", "is a workbook"),
        (CLEAN.encode() + b"\x81,\x8d,1\n", "Save it as UTF-8"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], "damaged gzip"),
    ],
)
def test_what_cannot_be_read_for_certain_is_refused_with_its_cause(read, content, message):
    with pytest.raises(DataError, match=message):
        read(content)


@pytest.mark.parametrize("required", [(), ("text", "label")])
def test_a_file_with_no_header_is_refused_with_a_call_that_reads_it(read, tmp_path, required):
    call = "pandas.read_csv(path, sep='\\t', quoting=3, names=[...]) and pass the DataFrame"
    with pytest.raises(DataError, match=f'no header: "ham" .*{re.escape(call)}'):
        read('ham\tHello\nspam\t"Win\nham\tBye"\n', required)
    frame = pd.read_csv(tmp_path / "table.csv", sep="\t", quoting=3, names=["label", "text"])
    assert frame["text"].tolist() == ["Hello", '"Win', 'Bye"']


@pytest.mark.parametrize("content", ["5.1,rose\n4.9,rose\n", "1e-3,.5\n2,3\n", "1,,3\n4,5,6\n"])
def test_a_first_row_of_values_is_not_taken_for_names(read, content):
    with pytest.raises(DataError, match=re.escape("read_csv(path, names=[...])")):
        read(content, required=())


def test_names_that_resemble_values_are_still_names(read):
    assert read("spam,n\nham,1\nspam,2\n", ()) == {"spam": ["ham", "spam"], "n": [1, 2]}
    assert read("spam,t\nspam,Win\n", ("spam",)) == {"spam": ["spam"]}
    assert read("0,1,kind\n0,1,a\n", ()) == {"0": [0], "1": [1], "kind": ["a"]}
    assert read(",0\n0,5\n", ()) == {"column_1": [0], "0": [5]}


def test_separators_at_the_ends_of_lines_make_no_columns(read):
    assert read(CLEAN.replace("\n", ",,,\n"), required=()) == EXPECTED


@pytest.mark.parametrize("header", ["a,b", '"a","b"'])
def test_joined_files_that_each_had_a_bom_gain_no_row(read, header):
    content = f"\ufeff{header}\nx,1\n\ufeff{header}\ny,2\n"
    assert read(content, ()) == {"a": ["x", "y"], "b": [1, 2]}


def test_every_int64_keeps_its_last_digit(read):
    table = read(f"id,huge\n{2**63 - 1},{2**63}\n{1 - 2**63},1\n", ("id", "huge"))
    assert table == {"id": [2**63 - 1, 1 - 2**63], "huge": [2.0**63, 1.0]}


def test_matching_a_wide_header_does_not_compare_every_pair_of_names(read, monkeypatch):
    folded, names = [], tuple(f"pixel{n}" for n in range(30))
    monkeypatch.setattr(csv_header, "fold", lambda name: folded.append(name) or name.lower())
    assert read(f"{','.join(names).upper()}\n{','.join('1' * 30)}\n", names) == {
        name: [1] for name in names
    }
    assert len(folded) == 2 * len(names)


def test_another_column_settles_an_ambiguous_mark(read):
    assert read("a;b\n1.250;0,5\n", ("a", "b")) == {"a": [1250], "b": [0.5]}
    assert read("a;b\n1.250;0.5\n", ("a", "b")) == {"a": [1.25], "b": [0.5]}


def test_the_last_row_can_decide_a_type(read, monkeypatch):
    monkeypatch.setattr(csv_rows, "_CELLS_AT_ONCE", 4)
    table = read("a,b,c,d\n" + "1,1,TRUE,07\n" * 5 + "0.5,x,false,08\n", (), text=["d"])
    assert [table[name][-2:] for name in "abcd"] == [
        [1, 0.5],
        ["1", "x"],
        [True, False],
        ["07", "08"],
    ]


def test_stray_quotes_in_tab_separated_text_merge_no_rows(read):
    texts = ['"Hi there', "fine", 'bye"']
    assert read("t\tn\n" + "".join(f"{t}\t1\n" for t in texts), ("t",)) == {"t": texts}
    assert read('t\tn\n"two\nlines"\t1\n', ("t",)) == {"t": ["two\nlines"]}


def test_a_folder_of_files_is_one_table(store, tmp_path):
    for year, content in ((2025, "a,b\n1,2\n"), (2026, "b;a\n4;3\n")):
        store.write(f"{tmp_path}/table/year={year}/part.csv", content.encode())
    with closing(open_rows(store, tmp_path / "table", ColumnRequest((), True))) as rows:
        table = pa.concat_tables(rows.tables()).to_pydict()
    assert table == {"a": [1, 3], "b": [2, 4], "year": [2025, 2026]}


def test_a_gap_in_a_lone_column_is_a_row(read):
    assert read('x\n1\n""\n\n3\n', ("x",)) == {"x": [1, None, 3]}


def test_a_rating_is_no_total_and_ids_keep_their_digits(read):
    table = read(f"rating,zip,id\ngood,00501,1\naverage,12345,{10**20 + 1}\n", ())
    assert table == {
        "rating": ["good", "average"],
        "zip": ["00501", "12345"],
        "id": ["1", str(10**20 + 1)],
    }
