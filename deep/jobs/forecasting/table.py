"""Reading of a delimited text file as string columns, and of localised numbers in them."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Callable
from pathlib import Path

import pandas as pd

from cenn.errors import CennError, UsageError

type Substitutions = dict[str, str | Callable[[re.Match[str]], str]]

MAX_BYTES = 200 * 10**6

_MAX_HEADER_LINE = 1000
_MISSING_MARKERS = [
    spelling
    for marker in ("NA", "N/A", "N.A.", "#N/A", "NaN", "Null", "None", "Missing", "\\N")
    for spelling in (marker, marker.lower(), marker.upper())
] + ["", "-", "--", "---", "–", "—", ".", "..", "...", "?"]
_TOTAL_PATTERN = r"(?i)(?:(?:grand |sub)?totals?|sum|average|mean)\b"
_NUMBER_SUBSTITUTIONS: Substitutions = {
    r"[\s'\u2019$€£¥₹%=\"]|^(?:USD|EUR|GBP|CHF)|(?:USD|EUR|GBP|CHF)$": "",
    r"(?<=\d)[*#]+$": "",  # A flag, such as the one for an estimated value.
    r"[\u2212–]": "-",
    r"^\((.*)\)$|^([^-]+)-$": r"-\1\2",  # Accounting notation writes -1 as (1) or 1-.
}


def read_table(
    path: Path, column: str, encoding: str | None, notes: list[str]
) -> tuple[pd.DataFrame, str]:
    """Read the rows of `path` from the header that names `column` to that column's last value.

    Return the stripped cells, with NA for missing values and line numbers as the index, and the
    separator. The lines of units, a total or footnotes around the rows are listed in `notes`.
    """
    lines = _read_lines(path, encoding)
    header_line, separator, header = _find_header(lines[:_MAX_HEADER_LINE], column)
    rows = _read_rows(lines[header_line:], header_line + 1, separator, [*header, "(surplus)"])
    table = _select_data_rows(rows, find_column(rows.iloc[:, :-1], column))
    if skipped_lines := rows.index.difference(table.index).tolist():
        notes.append(f"Skipped lines around the data: {str(skipped_lines)[1:-1]:.200}.")
    reject_cells(
        table.iloc[:, -1],
        table.iloc[:, -1].notna(),
        f"is beyond the last field of the header in line {header_line}. "
        "Quote the values that contain the separator.",
    )
    return table.iloc[:, :-1], separator


def normalize_name(name: str) -> str:
    """Case-fold `name`, and remove the whitespace and punctuation that vary between exports."""
    return re.sub(r"[\s_'\"#*:-]+", "", unicodedata.normalize("NFKC", name)).casefold()


def find_column(table: pd.DataFrame, name: str) -> pd.Series:
    """Return the column of `table` that has `name`, exactly or after `normalize_name`."""
    matches = [column for column in table if normalize_name(column) == normalize_name(name)]
    matches = [column for column in matches if column == name] or matches
    if len(matches) != 1:
        raise UsageError(
            f"There is {'more than one' if matches else 'no'} column {name!r}. "
            f"The columns are: {', '.join(table)}."
        )
    return table[matches[0]]


def reject_cells(cells: pd.Series, is_invalid: pd.Series, problem: str) -> None:
    """Raise `CennError` with the line and text of the first invalid one of `cells`, if any."""
    if is_invalid.any():
        line, text = next(cells[is_invalid].astype("string").fillna("").items())
        raise CennError(f"Line {line}: {text!r} in column {cells.name!r} {problem}")


def apply_substitutions(text: pd.Series, substitutions: Substitutions) -> pd.Series:
    """Replace each pattern of `substitutions` in `text`, in order."""
    for pattern, replacement in substitutions.items():
        text = text.str.replace(pattern, replacement, regex=True)
    return text


def parse_numbers(cells: pd.Series, decimal: str | None, separator: str) -> pd.Series:
    """Parse `cells` as floats, with NaN for each cell that is missing or not a number.

    The decimal separator is `decimal`, or else the one with which more cells are numbers.
    """
    unique_cells = cells.dropna().drop_duplicates()
    text = unique_cells.str.normalize("NFKC").pipe(apply_substitutions, _NUMBER_SUBSTITUTIONS)
    results = [_parse_floats(text, mark) for mark in decimal or ".,"]
    numbers = max(results, key=pd.Series.count)
    # A decimal point is implied if commas separate the fields, or if the file has no use for them.
    may_use_comma = separator == ";" or (separator != "," and text.str.contains(",").any())
    if may_use_comma and numbers.count() == results[-1].count():
        is_ambiguous = numbers.notna() & (numbers != results[-1])
        reject_cells(unique_cells, is_ambiguous, "is ambiguous. Pass --decimal . or --decimal ,")
    return cells.map(numbers.set_axis(unique_cells)).astype(float)


def _parse_floats(text: pd.Series, decimal: str) -> pd.Series:
    thousands = "," if decimal == "." else "."
    integer_part = rf"(?:[1-9]\d{{0,2}}(?:[{thousands}]\d{{2,3}})*[{thousands}]\d{{3}}|\d*)"
    pattern = rf"[-+]?{integer_part}(?:[{decimal}]\d*)?(?:[eE][-+]?0?\d\d?)?"
    text = text.where(text.str.fullmatch(pattern)).str.replace(thousands, "")
    return pd.to_numeric(text.str.replace(decimal, "."), errors="coerce").astype(float)


def _read_lines(path: Path, encoding: str | None) -> list[str]:
    if (byte_count := path.stat().st_size) > MAX_BYTES:
        raise CennError(
            f"The file must be at most {MAX_BYTES // 10**6} MB, but has {byte_count:,} bytes. "
            "Keep only the latest rows."
        )
    data = path.read_bytes()
    try:
        text = data.decode(encoding or json.detect_encoding(data), "replace")
    except LookupError:
        raise UsageError(
            f"encoding must name a text encoding, such as cp1252, but got {encoding!r}."
        ) from None
    if "\0" in text or not text.strip():
        raise CennError("The file must be a text table, but is empty or binary. Save it as CSV.")
    return io.StringIO(text, newline=None).readlines()


def _find_header(lines: list[str], column: str) -> tuple[int, str, list[str]]:
    """Return the line number, separator and cells of the first of `lines` that names `column`.

    A line is a title if a later one names `column` before any field holds a number. Space is the
    separator only if no other one gives a match.
    """
    for separators in ("\t;|,", " "):
        header = None
        for number, line in enumerate(lines, 1):
            if header and re.search(rf"(?:^|[{separators}])\W*\d", line):
                break
            if number > 1 and line[0].isdigit():  # In a row of data, a match is a value such as 3.
                continue
            text = line.removeprefix("# ")[: csv.field_size_limit()]
            for separator in reversed(separators):
                cells = next(csv.reader([text], delimiter=separator, skipinitialspace=True))
                if normalize_name(column) in map(normalize_name, cells):
                    header = number, separator, cells
        if header:
            return header
    raise UsageError(
        f"There is no column {column!r}: a header row must name it. "
        f"The file starts with {''.join(lines[:3])!r:.300}."
    )


def _read_rows(lines: list[str], first_line: int, separator: str, names: list[str]) -> pd.DataFrame:
    """Read the non-empty rows of `lines` into the columns `names`, indexed by line number."""
    try:
        # With `usecols`, pandas pads or truncates each row to the width of the generated header.
        rows = pd.read_csv(
            io.StringIO(separator.join("x" * len(names)) + "\n" + "".join(lines)),
            sep=separator,
            usecols=range(len(names)),
            index_col=False,
            dtype="string[python]",
            na_filter=False,
            skipinitialspace=True,
            skip_blank_lines=False,
        )
    except pd.errors.ParserError:
        line = max(number for number, line in enumerate(lines, first_line) if '"' in line)
        raise CennError(f"A quote in or above line {line} is never closed.") from None
    if len(rows) < len(lines):  # A quoted cell spans several lines.
        newline_counts = rows.apply(lambda cells: cells.str.count("\n")).sum(axis=1)
        rows.index += newline_counts.cumsum().shift(fill_value=0).to_numpy(int)
    rows.index += first_line
    rows = rows[~rows.isin([""]).all(axis=1)].apply(lambda cells: cells.str.strip())
    rows = rows.mask(rows.isin(_MISSING_MARKERS))
    return rows.set_axis([" ".join(name.split()) for name in names], axis=1)


def _select_data_rows(rows: pd.DataFrame, values: pd.Series) -> pd.DataFrame:
    """Return `rows` from the first that has a number to the last that has one of `values`."""
    labels = rows.iloc[:, 0]
    is_total = labels.str.match(_TOTAL_PATTERN, na=False) & ~labels.duplicated(keep=False)
    last_line = rows.index[values.str.contains(r"\d", na=False) & ~is_total].max()
    for line, cells in rows[rows.index <= last_line].iterrows():
        if cells.str.contains(r"(?:^|\s)\W*\d").any():  # A unit such as m3 is not a number.
            return rows.loc[line:last_line]
    raise CennError(f"The column {values.name!r} must contain numbers, but has none.")
