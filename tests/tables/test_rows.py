import gzip
import io
import random
import sys
import tracemalloc
from pathlib import Path

import pytest

from backstay.records.problem import Problem
from backstay.tables.rows import read_rows

LAYOUTS = {"sizes": ("size_mb", "count"), "lists": ("ids",)}
CLEAN = "size_mb,count\n1.5,2\n3,4000\n"


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(content):
        Path("f").write_bytes(content if isinstance(content, bytes) else content.encode())
        return [
            row.integers("ids")
            if row.layout == "lists"
            else (row.number("size_mb"), row.integer("count"))
            for row in read_rows(Path("f"), LAYOUTS)
        ]

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-le"),
        CLEAN.encode("utf-16-be"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "Größe\nsize_mb;count\n1,5;2\n3;4\xa0000".encode("cp1252"),
        'My "export, May\n\nsep=,\n' + CLEAN + ",\n  \n",
        "```csv\n" + CLEAN + "```\n",
        " Count \tSize (MB)\t\n2\t 1,5\t\n\n4e3\t3\t\n",
        'size_mb, note, count\n"1.5", "two\nlines, here", 2.0\n3, 5" disk, "4,000"\n',
        "size_mb,count\n1.5,2\n\ufeffsize_mb,count\n3,4000\n",
        '// made today\n{"Count": 2, "sizeMb": 1.5},\n\n{"size_mb": "3", "count": 4000.0, "x": {}}',
    ],
)
def test_a_table_reads_alike_however_it_was_saved(read, content):
    assert read(content) == [(1.5, 2), (3, 4000)]


def test_lists_read_alike_from_json_and_csv_and_large_ids_stay_exact(read):
    big = 2**64 + 1
    assert read(f'{{"ids": [1.0, "2", {big}]}}\n{{"ids": []}}') == [(1, 2, big), ()]
    assert read(f'ids\n"[1, 2, {big}]"\n[]\n3 4') == [(1, 2, big), (), (3, 4)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "f: there is no header"),
        ("Title\nsize_mb;total\n", "f: a needed column is missing from 'size_mb', 'total'"),
        ("count,size_mb,Count\n", "f:1: count: two columns"),
        (CLEAN + "\n1,n/a", "f:5: count: 'n/a' is not a number"),
        (CLEAN + "1,\x1b[2J", r"f:4: count: '\x1b[2J' is not a number"),
        (CLEAN + "1,", "f:4: count: there is no value"),
        (CLEAN + "1", "f:4: this row has 1 cells"),
        (CLEAN + "1,4,000", "f:4: this row has 3 cells"),
        (CLEAN + '1,"2\n3,4\n', "f:4: a quote is never closed"),
        ('{"ids": [1]}\n{"ids": [1', "f:2: the JSON breaks"),
        ('{"ids": [1]}\n{"other": 1}', "f:2: ids: there is no value"),
        ('{"ids": [1]}\n7', "f:2: this is not an object"),
        ('{"ids": [1], "ids": [2]}', "f:1: ids: two columns"),
        ('{"ids": [1.5]}', "f:1: ids: '[...]' is not a list of whole numbers"),
        ('[\n{"ids": [1]}]', "f:1: this is a JSON array"),
        (gzip.compress(CLEAN.encode(), mtime=0), "f: this is compressed"),
        (b"PK\x03\x04", "f: this is a workbook"),
        (b"\x7fELF\0\0", "f:1: this is not text"),
        pytest.param('{"ids": ' + "[" * 100_000, "f:1: a number is too long or", id="deep"),
        pytest.param(CLEAN + "1" * (2**20 + 1), "f:4: this line is over", id="long line"),
        pytest.param(CLEAN + '"\n",' * 300_000, "f:4: a quote is never", id="long record"),
    ],
)
def test_what_cannot_be_read_is_named_with_its_line_and_mend(read, content, message):
    with pytest.raises(Problem) as caught:
        read(content)
    assert str(caught.value).startswith(message)
    assert "; " in str(caught.value)


def test_a_missing_file_and_a_folder_are_named(tmp_path):
    with pytest.raises(Problem, match="No such file"):
        next(read_rows(tmp_path / "gone", LAYOUTS))
    with pytest.raises(Problem, match="is a folder"):
        next(read_rows(tmp_path, LAYOUTS))


def test_standard_input_is_read_only_as_far_as_it_is_wanted(monkeypatch):
    stdin = io.BytesIO((CLEAN + "5,6\n" * 100_000).encode("utf-16"))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(stdin))
    assert next(read_rows(Path("-"), LAYOUTS)).number("size_mb") == 1.5
    assert stdin.tell() < 100_000


def test_memory_does_not_grow_with_the_file(tmp_path):
    path = tmp_path / "f"
    path.write_text("size_mb,count,note\n" + f"1,2,{'x' * 1000}\n" * 5000)
    tracemalloc.start()
    try:
        assert sum(row.integer("count") for row in read_rows(path, LAYOUTS)) == 10_000
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()


def test_a_mangled_file_is_read_or_refused(read):
    rng = random.Random(1)
    refused = 0
    for source in [CLEAN, '{"size_mb": 1.5, "count": 2}\n' * 2, '{"ids": [1, 2]}\n'] * 300:
        data = bytearray(source.encode())
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data))
            data[at : at + rng.randint(0, 1)] = [rng.choice(b'",;\t\n\r\0\xff{}[].-e9 \\')]
        try:
            read(bytes(data))
        except Problem:
            refused += 1
    assert 0 < refused < 900
