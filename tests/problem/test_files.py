import gc
import json
import re

import pytest

from ckbuilder.errors import ProblemFileError
from ckbuilder.limits import MAX_FILE_BYTES, MAX_GROUPS, MAX_PROBLEMS
from ckbuilder.problem import Entry, ProblemDescriptor, load_problems
from ckbuilder.problem.entries import json_schema
from ckbuilder.problem.files import bundled_names

FIELDS = {"name": "stem", "count": 3, "note": "née", "layout": "NHWC", "dtype": "bf16", "stride": [2, 1]}
ENTRY = Entry(ProblemDescriptor(layout="NHWC", dtype="bf16", stride=(2, 1)), "stem", 3, "née")
TOML = "".join(f"{key} = {json.dumps(value)}\n" for key, value in FIELDS.items())


@pytest.fixture
def load(tmp_path):
    def load(name, text, encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return load_problems(tmp_path / name)

    return load


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", json.dumps({"about": "x", "problems": [FIELDS]}, indent=1)),
        ("a.json", json.dumps([FIELDS], ensure_ascii=False)),
        ("A.JSON", json.dumps({key.title(): value for key, value in FIELDS.items()})),
        ("a.toml", f"[[Problems]]\n\n{TOML}"),
        ("a.toml", TOML),
    ],
)
def test_forms_as_unix_and_windows_save_them(load, name, text):
    assert load(name, text) == load(name, text.replace("\n", "\r\n"), "utf-8-sig") == [ENTRY]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", json.dumps([FIELDS, {**FIELDS, "stride": [1, 0]}]), "problem 2 ('stem'): stride[1]: Input should"),
        ("a.json", json.dumps({**FIELDS, "cuont": 1}), "did you mean 'count'"),
        ("a.json", json.dumps({**FIELDS, "count": 0}), "count: Input should"),
        ("a.json", json.dumps({**FIELDS, "Stride": 1}), "'stride' is given twice"),
        ("a.json", json.dumps({"layout": "NWC"}), "dtype: Field required"),
        ("a.json", '{"problem": []}', "did you mean 'problems'"),
        ("a.json", '{"layuot": "NWC", "stride": 1}', "did you mean 'layout'"),
        ("a.json", '{"layout": "RCR", "dtype": "fp16", "sizes": [[1, 2, 3]]}', "needs 'op': 'grouped_gemm'"),
        ("a.json", "[]", "expected a problem"),
        ("a.json", "[3]", "problem 1: expected a table"),
        ("a.json", "[\n{]", "line 2"),
        ("a.json", "[" * 17 + "]" * 17, "nested at most 16"),
        ("a.json", "[" * 10**6, "nested at most 16"),
        ("a.toml", "a." * 10**5 + "a = 1", "nested at most 16"),
        ("a.toml", "a = " + "[" * 10**5, "nested at most 16"),
        ("a.json", " " * (MAX_FILE_BYTES + 1), "at most 16777216 bytes"),
        ("a.json", json.dumps([0] * (MAX_PROBLEMS + 1)), "at most 100000 problems"),
        ("a.json", "[" + "{}," * 10**6, "at most 100000 problems"),
        ("a.log", "x\\\n" * 10**6, "line 1: expected at most 1048576 characters"),
        ("a.txt", json.dumps(FIELDS), "end in .json or .toml"),
    ],
    ids=lambda value: value[:24],
)
def test_errors_name_the_file_the_problem_and_the_field(load, name, text, message):
    with pytest.raises(ProblemFileError, match=f"{name}: .*{re.escape(message)}"):
        load(name, text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (lambda: "[[problems]]\n" * (MAX_PROBLEMS + 1), "at most 100000 problems"),
        (lambda: "problems = [" + "{}," * 10**6, "at most 100000 problems"),
        (lambda: "sizes = [" + "[1, 1, 1]," * (MAX_GROUPS + 1), "at most 1048576 groups"),
        (lambda: "a = [" + "1," * 10**6 + "[" * 16, "nested at most 16"),
    ],
)
def test_toml_past_a_limit_is_refused_unparsed(load, monkeypatch, text, message):
    monkeypatch.delattr("tomllib.loads")
    with pytest.raises(ProblemFileError, match=message):
        load("a.toml", text())


def test_millions_of_json_lists_are_refused_without_collecting_garbage(load):
    text, collections = "[" + "[]," * 10**6 + "[]]", lambda: gc.get_stats()[0]["collections"]
    before = collections()
    with pytest.raises(ProblemFileError, match="at most 100000 problems"):
        load("a.json", text)
    assert collections() - before < 20 and gc.isenabled()


@pytest.mark.parametrize("quotes", ['"', "'", '"""', "'''"])
def test_strings_and_comments_count_towards_no_limit(load, quotes):
    note = "[{a." * 20 + "a." * 20
    (entry,) = load("a.toml", f'# it\'s {note}\nlayout = "NWC"\ndtype = "fp16"\nnote = {quotes}{note}{quotes}\n')
    assert entry.note == note


def test_bundled_workloads():
    assert all(load_problems(name) for name in bundled_names())
    assert sum(entry.count for entry in load_problems("ResNet50")) == 53
    with pytest.raises(ProblemFileError, match="did you mean 'resnet50'"):
        load_problems("resnet")


def test_outside_cases(shared):
    for path in (shared / "cases").glob("*.json"):
        assert [entry.name for entry in load_problems(path)] == [
            x["name"] for x in json.loads(path.read_text())["problems"]
        ]


def test_the_schema_describes_what_users_write():
    convolution = json_schema()["$defs"]["ProblemDescriptor"]
    assert sorted(convolution["required"]) == ["dtype", "layout"]
    assert convolution["properties"].keys() >= FIELDS.keys()
    assert {"integer", "array"} <= {form.get("type") for form in convolution["properties"]["stride"]["anyOf"]}
