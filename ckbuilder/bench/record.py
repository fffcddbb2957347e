"""A benchmark's raw figures as JSON lines: the machine first, and then each row as soon as it is measured."""

import json
from dataclasses import asdict
from pathlib import Path

from pydantic import TypeAdapter

from ckbuilder.bench.rows import Row
from ckbuilder.errors import ArgumentError, ProblemFileError

VERSION = 1
_FORMAT = "ckbuilder benchmark"
_ROW = TypeAdapter(Row)


class Record:
    """A later row replaces an earlier one of the same layer."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.machine: dict[str, str] = {}
        self.rows: dict[tuple[str, ...], Row] = {}
        self._torn_at: int | None = None
        if path.exists():
            self._read(path.read_bytes())

    def _read(self, data: bytes) -> None:
        lines = data.splitlines()
        for number, line in enumerate(lines, 1):
            try:
                if self.machine and line.strip():
                    row = _ROW.validate_json(line)
                    self.rows[row.key] = row
                elif line.strip():
                    head = json.loads(line)
                    if (head["format"], head["version"]) != (_FORMAT, VERSION):
                        raise ValueError
                    self.machine = dict(head["machine"])
            except (ValueError, LookupError, TypeError, RecursionError):
                if not self.machine or number < len(lines) or data.endswith(b"\n"):
                    raise ProblemFileError(
                        f"{self.path}, line {number}: expected what `bench --record` writes, in version {VERSION}"
                    ) from None
                self._torn_at = len(data) - len(line)  # Its writer was killed.

    def start(self, machine: dict[str, str]) -> None:
        if not self.machine:
            self._append({"format": _FORMAT, "version": VERSION, "machine": machine})
        elif self.machine != machine:
            raise ArgumentError(f"record: {self.path} was measured with {self.machine}, and this is {machine}")
        self.machine = machine

    def add(self, row: Row) -> None:
        self.rows[row.key] = row
        fields = {name: value for name, value in asdict(row).items() if value}
        self._append({name: float(f"{x:.5g}") if isinstance(x, float) else x for name, x in fields.items()})

    def _append(self, fields: dict[str, object]) -> None:
        with self.path.open("a+b") as file:
            if self._torn_at is not None:
                file.truncate(self._torn_at)
                self._torn_at = None
            file.seek(max(file.seek(0, 2) - 1, 0))
            start = b"" if file.read(1) in b"\n" else b"\n"
            file.write(start + json.dumps(fields, separators=(",", ":")).encode() + b"\n")
