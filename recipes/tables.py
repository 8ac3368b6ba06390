"""Columns from CSV, JSON Lines and Parquet files, a row at a time.

The loaders of `datasets` cannot name the line of a fault, and they guess: a stray comma in the first row shifts every
column, and "2020-01-01" becomes a date. So the files are parsed by `csv`, `json` and `pyarrow` directly.
"""

import csv
import json
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import date, time
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from lightning_memopt import MemOptError
from lightning_memopt.inputs.listing import reading
from lightning_memopt.recipes import json_rows
from lightning_memopt.recipes.files import LONGEST_ROW, TOO_LONG, decoded, located, suffix_of

Rows = Iterator[tuple[str, dict[str, Any]]]  # each with its place, such as "line 3"
Find = Callable[[Sequence[str], str], dict[str, int]]  # from a header and its place to the positions of the columns

FORMATS = {
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
}
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\0"  # which `decoded` lets through nowhere
_LINES_ABOVE_HEADER = 20
_PARQUET_ROWS = 16  # at a time, as each may be long


def format_of(path: Path) -> str:
    if not (format := FORMATS.get(suffix_of(path))):
        raise MemOptError(f"{path} is not named as a table. Set `data.format` to jsonl, csv or parquet.")
    return format


def read_records(path: Path, format: str, columns: Sequence[str], others: Sequence[str], expected: str) -> Rows:
    """The cells that each row fills, with the file and the line. A row needs one of `columns`, as `expected` says."""

    def find(names: Sequence[str], where: str) -> dict[str, int]:
        has = set(map(plain_name, names))
        if has.isdisjoint(columns):
            raise MemOptError(f"{where}: there must be {expected}; it has {_listed(names)}.")
        return _positions([column for column in (*columns, *others) if column in has], names, where)

    count = 0
    for place, values in _READERS[format](path, (*columns, *others), find):
        if record := {name: value for name, value in values.items() if not _is_blank(value)}:
            count += 1
            yield f"{path}, {place}", record
    if not count:
        raise MemOptError(f"{path} has no rows with {expected}.")


def _is_blank(value: Any) -> bool:
    return value in (None, []) or value != value or (isinstance(value, str) and not value.strip())


def read_rows(path: Path, format: str, columns: Sequence[str]) -> Iterator[list[str]]:
    """The cells of `columns`, whose names are matched in any letter case. Rows that are blank in all are left out."""
    count = 0
    for place, values in _READERS[format](path, columns, partial(_positions, columns)):
        cells = [as_text(values[name], f"{path}, {place}: `{name}`") for name in columns]
        blank = [name for name, cell in zip(columns, cells, strict=True) if not cell.strip()]
        if not blank:
            count += 1
            yield cells
        elif len(blank) < len(columns):
            raise MemOptError(f"{path}, {place}: `{blank[0]}` is empty. Fill it in, or remove the row.")
    if not count:
        raise MemOptError(f"{path} has no rows with text in `{columns[0]}`.")


def as_text(value: Any, what: str) -> str:
    if value is None or value != value:  # pandas writes NaN for a missing value
        return ""
    if not isinstance(value, str | int | float):
        raise MemOptError(f"{what} is a {type(value).__name__}, and must be text.")
    try:
        return str(value).encode().decode()
    except UnicodeEncodeError as error:
        raise MemOptError(f"{what} has half of a surrogate pair, which is not text.") from error


def plain_name(name: str) -> str:
    return unicodedata.normalize("NFKC", name).strip("\ufeff").strip().casefold()


def _listed(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:12]) or "none"


def _positions(columns: Sequence[str], names: Sequence[str], where: str) -> dict[str, int]:
    positions = {}
    for column in columns:
        found = [index for index, name in enumerate(names) if name == column]
        found = found or [index for index, name in enumerate(names) if plain_name(name) == plain_name(column)]
        if len(found) > 1:
            raise MemOptError(f"{where}: {len(found)} columns are named `{column}`. Rename all but one.")
        if not found:
            listed = _listed(names)
            keys = "`data.column`" if len(columns) == 1 else "`data.source_column` and `data.target_column`"
            raise MemOptError(f"{where}: there is no column `{column}`; it has {listed}. Add it, or set {keys}.")
        [positions[column]] = found
    return positions


def _csv(path: Path, columns: Sequence[str], find: Find) -> Rows:
    lines = decoded(path)
    start = list(islice(lines, _LINES_ABOVE_HEADER))
    above, dialect = _header(start, columns)

    def limited() -> Iterator[str]:
        row, size = 0, 0
        for text in chain(start[above:], lines):
            row, size = line, len(text) + size * (row == line)
            if size > LONGEST_ROW + 1:
                raise MemOptError(f"{path}, line {line}: a quoted cell does not end, or {TOO_LONG}")
            yield text

    reader = csv.reader(limited(), strict=True, **dialect)
    line, limit = above + 1, csv.field_size_limit(LONGEST_ROW)
    try:
        header = next(reader, [])
        positions = find(header, f"{path}, line {line}")
        names = list(map(plain_name, header))
        line = above + reader.line_num + 1
        for row in reader:
            is_header_again = bool(row) and plain_name(row[0][:100]) == names[0] and list(map(plain_name, row)) == names
            if any(map(str.strip, row)) and not is_header_again:
                if len(row) <= max(positions.values()) or any(map(str.strip, row[len(header) :])):
                    raise MemOptError(
                        f"{path}, line {line}: the row has {len(row)} cells, and the header has {len(header)}. Text "
                        f"with a {dialect['delimiter']!r} or a line break needs double quotes around it."
                    )
                yield f"line {line}", {name: row[position] for name, position in positions.items()}
            line = above + reader.line_num + 1
    except csv.Error as error:
        raise MemOptError(
            f"{path}, line {line}: a quoted cell does not end as it should. A double quote within one is written twice."
        ) from error
    finally:
        csv.field_size_limit(limit)


def _header(lines: list[str], columns: Sequence[str]) -> tuple[int, dict[str, Any]]:
    """How many lines are above the one that names the columns, and the dialect in which it does."""
    wanted = set(map(plain_name, columns))

    def cells(line: str, delimiter: str) -> list[str]:
        row = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])
        return list(filter(None, map(plain_name, row)))

    def fit(number: int, delimiter: str) -> tuple[int, bool, int, int]:
        names = cells(lines[number], delimiter)
        found = len(wanted.intersection(names))
        if found and any(len(cells(line, delimiter)) >= max(2, len(names)) for line in lines[:number]):
            found = 0  # what is above is no title, so this is a row that happens to hold the name
        return found, bool(names), -number, len(names)

    # Of equal fits the first wins, so a table of one column has no delimiter.
    candidates = [(number, delimiter) for number in range(len(lines)) for delimiter in _NO_DELIMITER + _DELIMITERS]
    number, delimiter = max(candidates, key=lambda candidate: fit(*candidate), default=(0, ","))
    return number, {"delimiter": delimiter, "skipinitialspace": bool(lines) and f"{delimiter} " in lines[number]}


def _json_lines(path: Path, columns: Sequence[str], find: Find) -> Rows:
    for place, record in json_rows.rows(path):
        if not isinstance(record, dict):
            example = json.dumps(dict.fromkeys(columns[: 2 if len(columns) == 2 else 1], "..."))
            raise MemOptError(f"{path}, {place}: this is not an object, such as {example}.")
        values = list(record.values())
        yield place, {name: values[position] for name, position in find(list(record), f"{path}, {place}").items()}


def _parquet(path: Path, columns: Sequence[str], find: Find) -> Rows:
    try:
        with reading(path), path.open("rb") as file:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)  # else a row group is held
            schema = table.schema_arrow
            found = {column: schema.field(position) for column, position in find(schema.names, str(path)).items()}
            batches = table.iter_batches(
                _PARQUET_ROWS, columns=[each.name for each in found.values()], use_threads=False
            )
            for number, row in enumerate(chain.from_iterable(map(_rows_of, batches)), 1):
                with located(f"{path}, row {number}"):
                    if row is None:
                        raise MemOptError(TOO_LONG)
                    json_rows.shallow(row)
                    cells = {column: _as_written(row[field.name], field.type) for column, field in found.items()}
                yield f"row {number}", cells
    except pyarrow.ArrowException as error:
        raise MemOptError(f"{path} is not a whole Parquet file: {error}") from error


def _rows_of(batch: Any) -> Iterable[dict[str, Any] | None]:
    """Has None for a row that is too long."""
    if batch.nbytes <= LONGEST_ROW:
        return batch.to_pylist()
    rows = (batch.slice(index, 1) for index in range(len(batch)))
    return (row.to_pylist()[0] if row.nbytes <= LONGEST_ROW else None for row in rows)


def _as_written(value: Any, kind: Any) -> Any:
    """Parquet gives an object the keys of all others in its column, as nulls, unless it is a map or JSON."""
    if value is None:
        return None
    if pyarrow.types.is_struct(kind):
        return {key: _as_written(each, kind[key].type) for key, each in value.items() if each is not None}
    if pyarrow.types.is_map(kind):
        return {key: _as_written(each, kind.item_type) for key, each in value}
    if isinstance(value, list):
        return [_as_written(each, kind.value_type) for each in value]
    if isinstance(value, date | time):  # Arrow's reader of JSON makes these of texts
        return value.isoformat().removesuffix("T00:00:00")
    return json_rows.parsed(value) if isinstance(kind, pyarrow.JsonType) else value


_READERS = {"csv": _csv, "jsonl": _json_lines, "parquet": _parquet}
