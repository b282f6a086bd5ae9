import bz2
import csv
import gzip
import io
import random
import re
from contextlib import closing

import pandas as pd
import pyarrow as pa
import pytest

from cerebro.data import CSV
from cerebro.data.sources.csv import dialect
from cerebro.data.sources.csv import header as csv_header
from cerebro.data.sources.csv import rows as csv_rows
from cerebro.data.sources.opening import open_rows
from cerebro.data.sources.source import ColumnRequest
from cerebro.errors import ConfigError, DataError
from cerebro.layout import Column

CLEAN = "Light,room name,n\n1.5,café,1\n-1200.25,NA,2\nNA,hall,3\n"
EXPECTED = {"Light": [1.5, -1200.25, None], "room name": ["café", None, "hall"], "n": [1, 2, 3]}
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def read(store, tmp_path):
    def read(content, required=tuple(EXPECTED), trained=None, carries=None, **stated):
        path = tmp_path / "table.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        request = ColumnRequest(required, bool(carries) or not required, carries=carries)
        with closing(open_rows(store, CSV(path, **stated), request, trained)) as rows:
            return pa.concat_tables(rows.tables()).to_pydict()

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.rstrip(),
        *(CLEAN.replace(",", separator) for separator in (";", "\t", "|", " , ")),
        *(CLEAN.replace("\n", ending) for ending in ("\r\n", "\r", "\n\n", ",\n", "\n,,\n")),
        *(
            CLEAN.encode(name)
            for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-32", "utf-32-be")
        ),
        gzip.compress(CLEAN.encode(), mtime=0),
        GERMAN,
        GERMAN.replace("1200", "1.200"),
        GERMAN.replace("1200", "1\u202f200").replace("-", "\u2212"),
        f"sep=;\n{GERMAN}",
        CLEAN.replace("-1200.25", '"-1,200.25"'),
        CLEAN.replace("1.5", '"1,5"').replace("-1200.25", '"-1200,25"'),
        CLEAN.replace("-1200.25", "(1200.25)"),
        CLEAN.replace("-1200.25", '"(1,200.25)"'),
        CLEAN.replace("-1200.25", "1200.25-"),
        GERMAN.replace("-1200,25", "1.200,25-"),
        CLEAN.replace("café", ' "café"'),
        CLEAN.replace(",1\n", ",1,,\n"),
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
        (CLEAN + "Total,,6\n", 'Row 4 .* starts with "Total"'),
        (CLEAN.replace("\nNA", "\nSubtotal,,3\nNA"), 'Row 3 .* starts with "Subtotal"'),
        (CLEAN.encode("cp1252"), 'encoding="cp1252"'),
        (CLEAN.replace("café", '"a"b'), "Line 2 .* quote that is not closed"),
        (CLEAN + '1,a,"2\n3,b,4\n', "Line 5 .* quote that is not closed"),
        ("Light,room name,n\n0,5,a,1\n1,5,b,2\n", "header .* has 3 names, but its rows have 4"),
        ("Light\troom name\tn\n1.250\ta\t1\n", "such as 1.250, whose mark.*decimal="),
        ("ham\tHello\nspam\tWin\n", "needs a header above them.*names="),
        ("Light,room name,n\n1,5,a,1\n1,7,b,2\n", "header .* has 3 names, but its rows have 4"),
        ("Light;room name;n\n1,250;a;1\n2,500;b;2\n", "such as 1,250, whose mark.*decimal="),
        ("Light;room name;n\n1.250;a;1\n2.500;b;2\n", "such as 1.250, whose mark.*decimal="),
        (b"PK\x03\x04....", "is a workbook"),
        (bz2.compress(CLEAN.encode()), "or an archive"),
        ('"Light" "n"\n1.5 1\n', "several names.*sep="),
        (CLEAN.encode() + b"\x81,\x8d,1\n", "Save it as UTF-8"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], "damaged gzip"),
    ],
)
def test_what_cannot_be_read_for_certain_is_refused_with_its_cause(read, content, message):
    with pytest.raises(DataError, match=message):
        read(content)


@pytest.mark.parametrize("required", [(), ("text", "label")])
def test_a_file_with_no_header_is_refused_until_it_is_given_names(read, required):
    content = 'ham\tHello\nspam\t"Win\nham\tBye"\n'
    with pytest.raises(DataError, match=r'no header: "ham" .*CSV\(path, names='):
        read(content, required)
    table = read(content, required, names=["label", "text"])
    assert table == {"label": ["ham", "spam", "ham"], "text": ["Hello", '"Win', 'Bye"']}


def test_given_names_must_fit_the_rows_and_may_repeat_the_header(read):
    assert read("A,B\n1,2\n", (), names=["a", "b"]) == {"a": [1], "b": [2]}
    with pytest.raises(DataError, match=r"Line 1 .* has 3 fields, but the table has 2 columns"):
        read("1,2,3\n", (), names=["a", "b"])


@pytest.mark.parametrize("content", ["5.1,rose\n4.9,rose\n", "1e-3,.5\n2,3\n", "1,,3\n4,5,6\n"])
def test_a_first_row_of_values_is_not_taken_for_names(read, content):
    with pytest.raises(DataError, match=re.escape("CSV(path, names=[...])")):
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
    assert table == {"id": [2**63 - 1, 1 - 2**63], "huge": [2**63, 1]}


def test_matching_a_wide_header_does_not_compare_every_pair_of_names(read, monkeypatch):
    folded, names = [], tuple(f"pixel{n}" for n in range(30))
    monkeypatch.setattr(csv_header, "fold", lambda name: folded.append(name) or name.lower())
    assert read(f"{','.join(names).upper()}\n{','.join('1' * 30)}\n", names) == {
        name: [1] for name in names
    }
    assert len(folded) < 10 * len(names)


@pytest.mark.parametrize(("wanted", "written"), [("t-1", "t1"), ("x_1", "x1"), ("t-1", "t+1")])
def test_a_name_that_differs_beside_a_digit_is_another_column(read, wanted, written):
    with pytest.raises(DataError, match="has no column"):
        read(f"t0,{written}\n1,2\n", (wanted,))


@pytest.mark.parametrize("other", ["0,5", "0.5"])
def test_no_other_column_settles_an_ambiguous_mark(read, other):
    with pytest.raises(DataError, match=r'"a" has numbers such as 1\.250.*decimal='):
        read(f"a;b\n1.250;{other}\n", ("a", "b"))


@pytest.mark.filterwarnings("error")
def test_between_commas_a_point_is_a_decimal_point_unless_another_column_denies_it(read):
    for other in ("x", "7", "0.5", '"1,234.5"'):
        assert read(f"a,b\n1.234,{other}\n", ("a", "b"))["a"] == [1.234]
    with pytest.raises(DataError, match=r"such as 1\.234.*decimal="):
        read('a,b\n1.234,"1,5"\n', ("a", "b"))


@pytest.mark.filterwarnings("error")
def test_what_the_user_states_is_not_guessed(read):
    assert read("a;b\n1.234;1,5\n", (), decimal=",") == {"a": [1234], "b": [1.5]}
    assert read("a;b\n1.234;1,5\n", (), decimal=".") == {"a": [1.234], "b": ["1,5"]}
    assert read("a:b,c\n1:x,y\n", (), sep=":") == {"a": [1], "b,c": ["x,y"]}
    assert read("a b\n1  2\n", (), sep=" ") == {"a": [1], "b": [2]}
    assert read("a\nGröße\n".encode("cp850"), (), encoding="cp850") == {"a": ["Größe"]}
    with pytest.raises(DataError, match=r"not text in utf-8 .*encoding="):
        read("a\nGröße\n".encode("cp850"), (), encoding="utf-8")


@pytest.mark.parametrize(
    "stated",
    [
        {"sep": ";;"},
        {"encoding": "ansi?"},
        {"decimal": ";"},
        {"dayfirst": "yes"},
        {"names": "a"},
        {"names": ["a", "a"]},
    ],
)
def test_an_option_that_cannot_be_is_refused_by_name(stated):
    with pytest.raises(ConfigError, match=next(iter(stated))):
        CSV("table.csv", **stated)


@pytest.mark.filterwarnings("error")
def test_the_first_letter_beyond_ascii_may_come_late(read):
    assert read("a,b\n" + f"{'x' * 999},1\n" * 1500 + "é,2\n", ())["a"][-1] == "é"


@pytest.mark.filterwarnings("error")
def test_a_row_may_start_with_total(read):
    table = read("firm,price,label\nShell,3.5,1\nBP,2.5,0\nTotal,4.5,1\nEsso,1.5,0\n", ())
    assert table["firm"] == ["Shell", "BP", "Total", "Esso"]
    assert len(read("word,y\nthe,1\n1999,0\nsum,1\nof,0\n", ())["word"]) == 4


@pytest.mark.parametrize("last", ["Total,100,9", "Average,20,2", "Summe,60,6", ",Итого,6"])
def test_a_closing_row_that_is_named_as_a_summary_is_refused(read, last):
    with pytest.raises(DataError, match=r"Row 4 .* as a row of totals does"):
        read(f"shop,x,label\na,10,1\nb,20,2\nc,30,3\n{last}\n", ())


def test_a_closing_row_of_sums_needs_no_name(read):
    rows = "".join(f"s{n},{n},{n % 3}\n" for n in range(10))
    with pytest.raises(DataError, match=r"Row 11 .* has the others' sums"):
        read(f"shop,x,label\n{rows}Kõik,45,9\n", ("x", "label"))


@pytest.mark.parametrize(
    ("rows", "line"),
    [
        ("a,1.5,1 b,2.5,5 Total,4,6", 4),
        ("a,1.5,1 b,2.5,5 Sum,2,6", 4),
        ("Total,4,6 a,1.5,1 b,2.5,5", 2),
        ("a,1.5,1 b,2.5,5 Subtotal,,6 c,1,1", 4),
        ("Total,9,9 b,2.5,5 Total,11.5,14", 4),
        ("a,1%,1 b,2%,5 Total,3%,6", 4),
        ("a,1.5,1 b,2.5,5 Total,-,6", 4),
        ("a,-1.5,1 b,-2.5,5 Total,4-,6", 4),
        ("2025,1,1 2026,2,5 Average,7,7", 4),
        ("a,100.4,1 b,200.4,5 Total,301,6", 4),
    ],
)
def test_a_row_that_sums_the_others_is_refused(read, monkeypatch, rows, line):
    monkeypatch.setattr(csv_rows, "BLOCK_BYTES", 12)
    with pytest.raises(DataError, match=f"Row {line - 1} .* row of totals"):
        read("name,x,y\n" + rows.replace(" ", "\n"), ())


def test_a_category_named_average_is_data_though_a_row_of_it_adds_up_by_chance(read):
    rows = "Good,1 Poor,2 Average,3 Good,4 Average,1 Poor,2 Average,5 Good,1".replace(" ", "\n")
    assert read(f"quality,rooms\n{rows}\n", ())["rooms"] == [1, 2, 3, 4, 1, 2, 5, 1]


def test_grades_and_phone_numbers_are_text(read):
    cells = {"a": ["1", "2-"], "b": ["+4915112345678"] * 2}
    assert read(pd.DataFrame(cells).to_csv(index=False), ()) == cells


@pytest.mark.parametrize(
    ("separator", "cell"),
    [(",", "a|b|c|d"), ("\t", "0.1,0.2,0.3"), ("\t", "Smith, Bob"), (";", "a,b")],
)
@pytest.mark.parametrize("name", ["tags", "last, first"])
def test_a_column_of_lists_is_not_split(read, separator, cell, name):
    table = pd.DataFrame({"id": range(30), name: cell})
    assert read(table.to_csv(sep=separator, index=False), ()) == table.to_dict("list")


def test_a_columns_own_cells_settle_its_mark(read):
    assert read("a;b\n1.125;x\n0,5;x\n", ("a",)) == {"a": [1125, 0.5]}


def test_an_ambiguous_column_that_nothing_names_is_text_aloud(read):
    with pytest.warns(UserWarning, match="Until then it is text"):
        assert read("a;b\n1.234;0\n", ())["a"] == ["1.234"]


def test_a_folder_may_hold_empty_files_but_no_other_kind(store, tmp_path):
    for name, content in (("a.csv", b"x\n1\n"), ("b.csv", b"")):
        store.write(f"{tmp_path}/t/{name}", content)
    with closing(open_rows(store, tmp_path / "t", ColumnRequest((), True))) as rows:
        assert pa.concat_tables(rows.tables()).to_pydict() == {"x": [1]}
    store.write(f"{tmp_path}/t/README.md", b"About")
    with pytest.raises(DataError, match=r'holds CSV, and other files too: "README\.md"'):
        open_rows(store, tmp_path / "t", ColumnRequest((), True))


def test_the_last_row_can_decide_a_type(read, monkeypatch):
    monkeypatch.setattr(csv_rows, "BLOCK_BYTES", 12)
    table = read(
        "a,b,c,d\n" + "1,1,TRUE,07\n" * 5 + "0.5,x,false,08\n",
        tuple("abcd"),
        {"d": Column("d", "str", (), 0, 0, False)},
    )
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
    table = read(f"rating,zip,id\naverage,00501,1\naverage,12345,{10**20 + 1}\n", ())
    assert table == {
        "rating": ["average", "average"],
        "zip": ["00501", "12345"],
        "id": ["1", str(10**20 + 1)],
    }


def test_a_quoted_na_is_text_and_a_bare_one_is_missing(read):
    for gap in ("", "\n,"):
        table = read(f'x,country\n1,"NA"{gap}\n"NA",NA\n3,DE\n', ("x", "country"))
        assert table == {"x": [1, None, 3], "country": ["NA", None, "DE"]}


@pytest.mark.parametrize("size", [4, 1000])
def test_codes_with_leading_zeros_are_numbers_only_if_none_merge(read, monkeypatch, size):
    monkeypatch.setattr(csv_rows, "BLOCK_BYTES", size)
    table = read("a,b,c,d\n01,1,10,0x1F\n001,01,02,31\n", tuple("abcd"))
    assert table == {"a": ["01", "001"], "b": ["1", "01"], "c": [10, 2], "d": ["0x1F", "31"]}


@pytest.mark.parametrize(
    "spelling",
    ["%d.%m.%Y", "%d/%m/%Y", "%m/%d/%y", "%Y/%m/%d", "%d %b %Y", "%B %d, %Y", "%d-%b-%y"],
)
@pytest.mark.parametrize("hours", ["", " %H:%M"])
def test_dates_in_any_spelling_read_as_in_iso_8601(read, monkeypatch, spelling, hours):
    monkeypatch.setattr(csv_rows, "BLOCK_BYTES", 16)
    days = pd.Series(pd.to_datetime(["2026-01-02", "2026-03-04", "2026-12-31", None]))
    days += pd.Timedelta(hours=18 if hours else 0)
    written = pd.DataFrame({"day": days.dt.strftime(spelling + hours), "n": 1}).to_csv(index=False)
    assert read(written, ()) == read(pd.DataFrame({"day": days, "n": 1}).to_csv(index=False), ())


def test_dates_with_two_readings_are_refused_until_the_order_is_stated(read):
    content = "day,n\n01/02/2026,1\n"
    with pytest.raises(DataError, match=r"such as 01/02/2026.*dayfirst=True"):
        read(content, ("day",))
    assert read(content, ("day",), dayfirst=True) == {"day": ["2026-02-01"]}
    assert read(content, ("day",), dayfirst=False) == {"day": ["2026-01-02"]}
    assert read("v,n\n1.2.10,1\n", ()) == {"v": ["1.2.10"], "n": [1]}


def test_a_birth_in_65_is_not_put_in_2065(read):
    assert read("born,n\n15/03/65,1\n20/04/85,2\n", ())["born"] == ["15/03/65", "20/04/85"]


def test_a_carried_cell_keeps_its_spaces_beside_an_empty_row_and_a_quoted_comma(read):
    table = read('x,code,name\n,,\n1, 7,"Smith, Bob"\n', ("x",), carries="values")
    assert table["code"] == [None, " 7"]


def test_carried_columns_keep_every_cell_row_and_name(read):
    content = "x,v,v,n,f,word\n1,1.10,2310009E13,5,1.0,NA\n,,,,,\n2,1.1,007,-6,1e-05, a \n"
    assert read(content, ("x",), carries="values") == {
        "x": [1, None, 2],
        "v": ["1.10", None, "1.1"],
        "v.1": ["2310009E13", None, "007"],
        "n": [5, None, -6],
        "f": [1.0, None, 1e-05],
        "word": ["NA", None, " a "],
    }


def test_a_row_past_the_limit_is_refused_by_it(read, monkeypatch):
    monkeypatch.setattr(csv_rows, "BLOCK_BYTES", 16)
    monkeypatch.setattr(dialect, "LONGEST_ROW", 100)
    with pytest.raises(DataError, match=r"Line 3 .* limit of 100 characters"):
        read(f"a,b\n1,2\n3,{'7' * 1000}\n", ())


@pytest.mark.parametrize("seed", range(20))
def test_any_text_comes_back_wherever_the_chunks_are_cut(read, monkeypatch, seed):
    rng, stream = random.Random(seed), io.StringIO(newline="")
    monkeypatch.setattr(csv_rows, "BLOCK_BYTES", rng.randrange(1, 60))
    pieces = ["a", "é", '"', ",", ";", "\n", "\r\n", "\t", " b", "\n,\n", "NA"]
    texts = ["t" + "".join(rng.choices(pieces, k=rng.randrange(6))) for _ in range(30)]
    ending, separator = rng.choice(["\n", "\r\n"]), rng.choice(",;\t")
    writer = csv.writer(stream, delimiter=separator, lineterminator=ending)
    writer.writerows([("x", "text"), *enumerate(texts)])
    assert read(stream.getvalue(), ("x",), carries="values") == {"x": [*range(30)], "text": texts}


def test_a_file_with_another_separator_settles_no_mark(store, tmp_path):
    def read(first, **stated):
        (tmp_path / "parts/1.csv").write_text(f"a,y\n{first},2\n")
        path, request = CSV(tmp_path / "parts", **stated), ColumnRequest(("a",), False)
        with closing(open_rows(store, path, request)) as rows:
            return pa.concat_tables(rows.tables())["a"].to_pylist()

    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/2.csv").write_text("a;y\n1.250,5;2\n3,5;1\n")
    assert read("7") == [7, 1250.5, 3.5]
    assert read("1.250", decimal=",") == [1250, 1250.5, 3.5]
    with pytest.raises(DataError, match=r"such as 1\.250, in files whose separators differ"):
        read("1.250")
