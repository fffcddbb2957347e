"""The tuning file."""

import json
import os
import resource
import signal
import timeit
from pathlib import Path

import pytest

import ckbuilder
from ckbuilder import ConvolutionBuilder, ProblemFileError
from ckbuilder.families import rank
from ckbuilder.families.base import Candidate
from ckbuilder.selection import winners
from ckbuilder.selection.keys import key_of
from ckbuilder.selection.winners import Winner, find, store, unreadable_lines
from ckbuilder.targets import HOST
from ckbuilder.tuning.declared import bind_usual
from tuning.problems import CONV, EXPERTS, UNFOLD

VERSION_1 = Path(__file__).parents[1] / "released/tuning-measured.jsonl"
WORK = bind_usual(CONV, HOST).work


def winner(position=1, **changes):
    candidate = rank(WORK, HOST)[position]
    line = json.loads(VERSION_1.read_text().splitlines()[0])
    return Winner(**line | {"family": candidate.family, "settings": candidate.settings} | changes)


def chosen():
    return rank(WORK, HOST).index(ConvolutionBuilder(CONV, "host").candidates()[0])


def test_version_1_is_found_for_ever(tuning_file):
    tuning_file.write_bytes(b"\xef\xbb\xbf" + VERSION_1.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert not unreadable_lines()
    for problem, text in zip((CONV, EXPERTS, UNFOLD), VERSION_1.read_text().splitlines(), strict=True):
        line = json.loads(text)
        offered = [Candidate(line["family"], "", settings=line["settings"])]
        work = bind_usual(problem, HOST).work
        assert find(key_of(work), work, HOST, offered).kernel == line["kernel"]


@pytest.mark.filterwarnings("error")
def test_the_latest_line_that_applies_wins(tuning_file):
    store(winner(1))
    store(winner(2))
    for other in ({"family": "Gone"}, {"settings": {}}, {"units": 9}, {"target": "sm_80"}, {"sizes": (2, 6, 7)}):
        store(winner(3, **other))
    with tuning_file.open("a") as file:
        file.write(json.dumps(winner(3).model_dump() | {"version": 2}) + "\n")
    assert chosen() == 2
    assert unreadable_lines() == [8]


def test_a_line_torn_anywhere_spoils_no_other(tuning_file):
    store(winner(1))
    whole = tuning_file.read_bytes()
    for length in range(1, len(whole) - 1, 41):
        tuning_file.write_bytes(whole + whole[:length])
        assert chosen() == 1
        store(winner(2))
        assert (chosen(), unreadable_lines()) == (2, [2])


@pytest.mark.parametrize("joint", [b"", b" ", b"\r", b"\xef\xbb\xbf", b"\0\0"])
def test_files_merge_although_the_last_newline_is_missing(tuning_file, joint):
    ours, theirs, other = (each.model_dump_json().encode() for each in (winner(1), winner(2), winner(3, units=1)))
    for first, second, expected in ((ours, other, 1), (other, theirs, 2), (ours, theirs, 2)):
        tuning_file.write_bytes(first + joint + second + b"\n" * expected)
        assert (chosen(), unreadable_lines()) == (expected, [])


@pytest.mark.full
def test_a_file_appended_to_a_torn_line_is_used(tuning_file):
    line, candidates = winner(2).model_dump_json().encode(), rank(WORK, HOST)
    for length in range(1, len(line)):
        tuning_file.write_bytes(line[:length] + line)
        assert (find(key_of(WORK), WORK, HOST, candidates), unreadable_lines()) == (winner(2), [1])


def test_a_line_that_is_commented_out_is_not_used(tuning_file):
    tuning_file.write_text(f"# {winner(2).model_dump_json()}\n")
    assert chosen() == 0


def test_sixteen_writers_lose_nothing(tuning_file):
    line, children = winner(), []
    for writer in range(16):
        children.append(os.fork())
        if not children[-1]:
            try:
                for index in range(5):
                    store(line.model_copy(update={"sizes": (writer, index)}))
            finally:
                os._exit(0)
    for child in children:
        os.waitpid(child, 0)
    assert len({tuple(json.loads(text)["sizes"]) for text in tuning_file.read_text().splitlines()}) == 80


def test_a_full_disk_loses_nothing(tuning_file):
    store(winner(1))
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (tuning_file.stat().st_size + 50, limits[1]))
    try:
        with pytest.warns(UserWarning, match='add the line\n{"version": 1'):
            store(winner(2))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert chosen() == 2
    store(winner(3, units=1))
    assert not winners._UNSAVED.get(tuning_file)
    assert (chosen(), unreadable_lines()) == (2, [2])


def test_a_batch_is_refused_before_it_is_timed_for_nothing(tuning_file):
    tuning_file.mkdir()
    with pytest.raises(ProblemFileError, match="cannot write the tuning file"):
        ckbuilder.tune([CONV], "host")
    assert chosen() == 0


def test_looking_up_is_quick(tuning_file):
    store(winner())
    line, candidates = tuning_file.read_text(), rank(WORK, HOST)
    tuning_file.write_text(line + "".join(line.replace("c16", f"c{17 + index}") for index in range(1000)))
    assert find(key_of(WORK), WORK, HOST, candidates)
    assert min(timeit.repeat(lambda: find(key_of(WORK), WORK, HOST, candidates), number=1, repeat=50)) < 1e-3
