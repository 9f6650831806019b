"""Files of texts, as R, pandas and spreadsheets save them."""

import csv
import io
import random

import pytest

from weightsmith.errors import WeightsmithError
from weightsmith.models.kinds.samples import read_texts
from weightsmith.models.kinds.tables import read_table
from weightsmith.schema.kind import SampleFiles

TEXTS = ["Good, très bon", 'a "b"']
CSV = 'id,text\n1,"Good, très bon"\n2,"a ""b"""\n'
SAVED = {
    "lines.txt": '\ufeffGood, très bon\r\n\r\na "b"',
    "spaces.csv": 'id, text\n1, "Good, très bon"\n  \n2, "a ""b"""\n',
    "semicolons.CSV": 'id;text\n1;Good, très bon\n2;"a ""b"""\n',
    "excel.csv": '\ufeffid, Text ,,\r\n1,"Good, très bon",,\r\n2,"a ""b""",,\r\n,,,\r\n',
    "old_mac.csv": CSV.replace("\n", "\r"),
    "sep_line.csv": 'sep=;\nid;text\n1;Good, très bon\n2;"a ""b"""\n',
    "titles.csv": "\nText,\nExported in May; twice,\n,\n" + CSV,
    "wrapped_title.csv": CSV.replace("id", '"row\nnumber"'),
    "trailing_delimiters.csv": 'id,text\n1,"Good, très bon",\n2,"a ""b""",\n',
    "one_column_with_semicolons.csv": 'text\nGood, très bon\n"a ""b"""\n',
    "pandas_index.csv": CSV.removeprefix("id"),
    "pandas.tsv": '\ttext\n0\tGood, très bon\n1\t"a ""b"""\n',
    "excel.tsv": 'id\ttext\n1\t"Good, très bon"\n2\t"a ""b"""\n',
    "glue.tsv": 'text\tid\nGood, très bon\t1\na "b"\t2\n',
    "write_csv2.csv": '"";"text";"x"\n"1";"Good, très bon";0,5\n"2";"a ""b""";1,5\n',
    "write_table.dat": '"text" "x"\n"1" "Good, très bon" 0.5\n"2" "a \\"b\\"" 1.5\n',
    "write_table_one_column.dat": '"text"\n"one" "Good, très bon"\n"two" "a \\"b\\""\n',
    "write_table.tsv": '"text"\t"x"\n"Good, très bon"\t0.5\n"a \\"b\\""\t1.5\n',
    "write_table_unquoted.tsv": 'text\tx\n1\tGood, très bon\t0.5\n2\ta "b"\t1.5\n',
    "readr.tsv": 'text\tx\nGood, très bon\t0.5\na ""b""\t1.5\n',
    "readr.dat": 'text x\n"Good, très bon" 0.5\n"a ""b""" 1.5\n',
    "title_with_the_columns_name.csv": "Text samples\n" + CSV,
    "records.jsonl": '{"text": "Good, très bon"}\n\n{"id": 2, "text": "a \\"b\\""}\n',
    "records.json": '[{"text": "Good, très bon"},\n {"text": "a \\"b\\""}]',
}


def texts_in(root, name, content, column=("text",)):
    (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [text for (text,) in read_texts(SampleFiles(name, column), root)]


@pytest.mark.parametrize("name", SAVED)
def test_texts_as_people_save_them(tmp_path, name):
    assert texts_in(tmp_path, name, SAVED[name], () if name == "lines.txt" else ("text",)) == TEXTS


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_excels_unicode_text(tmp_path, encoding):
    content = "\ufeff" + SAVED["excel.tsv"].replace("\n", "\r\n")
    assert texts_in(tmp_path, "a.txt", content.encode(encoding)) == TEXTS


@pytest.mark.parametrize(
    "texts",
    [
        ['"Go," he said.', "plain"],
        ['"never closed', "plain"],
        ['"Hello"', "plain"],
        ['"Yes, gladly"', "No, thanks"],
        ['"opens here', 'and closes here"'],
        ['"a ""b"""', 'a 5" nail'],
    ],
)
def test_in_a_data_sets_tsv_quotation_marks_are_text(tmp_path, texts):
    assert texts_in(tmp_path, "a.tsv", "text\tlabel\n" + "".join(f"{text}\t1\n" for text in texts)) == texts


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_NONNUMERIC, csv.QUOTE_ALL])
@pytest.mark.parametrize("delimiter", ",;\t")
def test_whatever_pythons_writer_writes_is_read_back(tmp_path, delimiter, quoting):
    """pandas uses that writer."""
    draw = random.Random(0)
    for _ in range(100):
        texts = ["".join(draw.choices('ab"",;\t\n\\ ', k=6)).strip() + "c" for _ in range(3)]
        texts = [text + draw.choice(["", '"']) for text in texts]
        file = io.StringIO()
        writer = csv.writer(file, delimiter=delimiter, quoting=quoting)
        writer.writerows([("id", "text", "label"), *((7, text, 1) for text in texts)])
        assert texts_in(tmp_path, "a.csv", file.getvalue()) == texts


def test_a_cells_place_is_its_line_in_the_file(tmp_path):
    (tmp_path / "a.csv").write_text('Reviews\n\ntext,Label\n"two\nlines",1\n\nlast\n')
    table = read_table("a.csv", tmp_path, ["text"])
    assert table.column("label", "labels") == {"line 4": "1", "line 7": None}


@pytest.mark.parametrize(
    ("name", "content", "column", "message"),
    [
        ("a.csv", b"text\nhello\n", (), "say with `column`"),
        ("a.csv", b"Title\nid,texts\n1,hello\n", ("text",), "Did you mean 'texts'"),
        ("a.csv", b"Text,TEXT\na,b\n", ("text",), "2 columns 'text'"),
        ("a.csv", b"text,label\nyes, and no,1\n", ("text",), "line 2 has more cells"),
        ("a.csv", b'text\n"never closed\nnext\n', ("text",), "line 2 has a quotation mark"),
        ("a.tsv", b'text\n"one\nor two"\n', ("text",), "line 3 may be a sample, or the rest"),
        ("a.jsonl", b'{"text": "a"}\n{"text": null}\n', ("text",), "line 2"),
        ("a.jsonl", b'{"text": "a"}\n{"te\n', ("text",), "line 2"),
        ("a.txt", "très".encode("cp1252"), (), "not UTF-8"),
        ("a.txt", "hello".encode("utf-16-le"), (), "not UTF-8"),
        ("a.txt", b"\n\n", (), "holds no samples"),
        ("a.csv", b"", ("text",), "holds no samples"),
        ("a.csv", b"id,text\n1,\n2,\n", ("text",), "holds no samples"),
    ],
)
def test_texts_that_are_refused(tmp_path, name, content, column, message):
    with pytest.raises(WeightsmithError, match=message):
        texts_in(tmp_path, name, content, column)
