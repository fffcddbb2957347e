"""A benchmark's raw figures as JSON lines: the machine first, and then each row as soon as it is measured."""

import json
from dataclasses import asdict
from pathlib import Path

from pydantic import TypeAdapter

from ckbuilder.bench.rows import Row
from ckbuilder.errors import ArgumentError, ProblemFileError
from ckbuilder.json_lines import append_lines, pieces

VERSION = 1
_FORMAT = "ckbuilder benchmark"
_ROW = TypeAdapter(Row)


class Record:
    """One machine's rows, kept in a file. A later row replaces an earlier one of the same layer."""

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
            found = pieces(line)
            for index, piece in enumerate(found, 1):
                # A killed writer leaves a torn row with no newline: it ends the file, or `cat` appended to it.
                if self.machine and not piece.is_whole and piece.data.startswith(b"{"):
                    if index < len(found):
                        continue
                    if number == len(lines) and data.endswith(piece.data):
                        self._torn_at = len(data) - len(piece.data)
                        continue
                self._read_object(piece.data, f"{self.path}, line {number}")

    def _read_object(self, data: bytes, where: str) -> None:
        try:
            fields = json.loads(data)
            if self.machine and "format" not in fields:
                row = _ROW.validate_json(data)
                self.rows[row.key] = row
                return
            if (fields["format"], fields["version"]) != (_FORMAT, VERSION):
                raise ValueError
            machine = dict(fields["machine"])
        except (ValueError, LookupError, TypeError, RecursionError):
            raise ProblemFileError(
                f"{where}: expected what `bench --record` writes: UTF-8 JSON, one object a line, in version {VERSION}"
            ) from None
        if self.machine and machine != self.machine:
            raise ProblemFileError(
                f"{where}: a second record starts here, measured with {machine}, but the first was measured with "
                f"{self.machine}. Keep each machine's record in its own file"
            )
        self.machine = machine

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
            append_lines(file, json.dumps(fields, separators=(",", ":")).encode() + b"\n")
