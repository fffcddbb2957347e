"""Benchmark records as users join, edit and save them."""

from pathlib import Path

import pytest

from ckbuilder import ProblemFileError
from ckbuilder.bench.record import Record

RELEASED = Path(__file__).parents[1] / "released/record.jsonl"
HEAD, FIRST, SECOND, THIRD = RELEASED.read_bytes().splitlines()
BOM = b"\xef\xbb\xbf"


@pytest.mark.parametrize("joint", [b"\n", b"", b"\r\n" + BOM, BOM, b"\n" + SECOND[:40]])
def test_records_of_one_machine_can_be_concatenated(tmp_path, joint):
    (path := tmp_path / "both").write_bytes(b"\n".join([HEAD, FIRST + joint + HEAD, SECOND, THIRD]))
    assert Record(path).rows == Record(RELEASED).rows


def test_resuming_removes_only_the_torn_row(tmp_path):
    (path := tmp_path / "record").write_bytes(HEAD + b"\n" + FIRST + SECOND + THIRD[:40])
    Record(path).add(list(Record(RELEASED).rows.values())[2])
    assert Record(path).rows == Record(RELEASED).rows


@pytest.mark.parametrize(
    ("tail", "message"),
    [
        (HEAD.replace(b"x86_64", b"aarch64"), "line 3: a second record starts here.*aarch64"),
        (b'{"name": "a whole object that is no row"}', "line 3: expected"),
        (b"a note", "line 3: expected"),
        (SECOND[:40] + b"\n" + THIRD, "line 3: expected"),
    ],
)
def test_what_is_not_a_torn_row_is_refused(tmp_path, tail, message):
    (path := tmp_path / "record").write_bytes(b"\n".join([HEAD, FIRST, tail]))
    with pytest.raises(ProblemFileError, match=message):
        Record(path)
