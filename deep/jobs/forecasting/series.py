"""Extraction of a time series from a table."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from cenn.errors import CennError, UsageError
from cenn.typing import StrPath
from deep.jobs.forecasting.dates import find_reversals, read_times, reject_times
from deep.jobs.forecasting.frequency import Step, find_outliers, infer_frequency, make_times_after
from deep.jobs.forecasting.table import find_column, parse_numbers, read_table, reject_cells

MAX_CATEGORIES = 24
# Nines, -1, the limits of 16-bit and 32-bit integers, and floats of 1e20 or more.
_FILL_VALUE_PATTERN = (
    r"-9\.9+|-?99+\.(?:9+|0)|-[19]\.0|-?(?:8888|3276[78]|65535|214748364[78])\.0|.*e\+[2-9]\d"
)


@dataclass
class Series:
    """Evenly spaced values, oldest first, with NaN if missing. The first column is the target.

    Attributes:
        values: One row for each step, indexed by time.
        step: The interval between rows.
        notes: Messages for the user about how the rows were processed.
    """

    values: pd.DataFrame
    step: Step
    notes: list[str]

    def get_future_times(self, count: int) -> pd.Index:
        """Return the times of the `count` steps after the last row."""
        return make_times_after(self.values.index[-1], self.step, count)


def read_series(
    path: StrPath,
    column: str,
    inputs: Sequence[str] = (),
    *,
    time: str | None = None,
    day_first: bool | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    missing: Sequence[str | float] = (),
) -> Series:
    """Read one column of a CSV file as a series.

    Args:
        path: The file. Its header is the first row that names `column`.
        column: The name of the column to forecast.
        inputs: The names of further columns, of numbers or categories.
        time: The name of the time column, or "none" to take the rows in the file's order.
        day_first: Whether 01/02/2024 is in February.
        decimal: The decimal separator, "." or ",".
        encoding: The encoding of a file that is not Unicode.
        missing: The markers that the file uses for missing values.

    Returns:
        The series, with `column` first.

    Raises:
        CennError: A row is invalid or ambiguous. The message names its line.
        UsageError: A column does not exist, or an option is invalid.
    """
    if decimal not in (None, ".", ","):
        raise UsageError(f"decimal must be '.' or ',', but got {decimal!r}.")
    markers, notes = pd.Series(missing, dtype="string").str.strip().str.lower(), list[str]()
    try:
        table, separator = read_table(Path(path), column, encoding, notes)
        target, *covariates = dict.fromkeys(
            find_column(table, name).name for name in [column, *inputs]
        )
        columns = [
            _parse_column(table[name], decimal, separator, markers, name == target)
            for name in (target, *covariates)
        ]
        times = None if time == "none" else read_times(table.drop(columns=target), time, day_first)
        if times is None:
            notes.append("There is no time column, so the rows are taken to be oldest first.")
            times = pd.Series(range(1, len(table) + 1), table.index, name="row")
        values, step = _regularize_rows(pd.concat(columns, axis=1), times, notes)
    except CennError as error:
        hint = " The file is not valid UTF-8: pass --encoding, such as cp1252."
        raise type(error)(f"{path}: {error}{hint if '\ufffd' in str(error) else ''}") from None
    first_time, last_time = values[target].dropna().index[[0, -1]]
    return Series(values.loc[first_time:last_time], step, notes)


def _parse_column(
    cells: pd.Series, decimal: str | None, separator: str, markers: pd.Series, is_target: bool
) -> pd.DataFrame:
    """Parse `cells` as numbers, or one-hot encode them if they are a categorical covariate.

    A cell that equals one of `markers`, as text or as a number, is missing.
    """
    cells = cells.mask(cells.str.lower().isin(markers))
    numbers = parse_numbers(cells, decimal, separator)
    is_missing = numbers.isin(pd.to_numeric(markers.str.replace(",", "."), "coerce").dropna())
    cells, numbers = cells.mask(is_missing), numbers.mask(is_missing)
    if cells.isna().all():
        raise CennError(f"The column {cells.name!r} must have at least one value, but is empty.")
    if not is_target and 2 * numbers.count() < cells.count():
        categories = cells.str.lower()
        is_excess = (~categories.duplicated() & categories.notna()).cumsum() > MAX_CATEGORIES
        reject_cells(cells, is_excess, f"exceeds the limit of {MAX_CATEGORIES} categories.")
        return pd.get_dummies(categories, prefix=cells.name, prefix_sep="=", dtype=float)
    remedy = "If it marks a missing value, pass it to --missing. Otherwise,"
    reject_cells(cells, cells.notna() & numbers.isna(), f"is not a number. {remedy} correct it.")
    reject_cells(
        cells,
        _find_fill_values(numbers) & ("none" not in markers.values),
        f"is probably a fill value. {remedy} pass --missing none.",
    )
    return numbers.to_frame()


def _find_fill_values(numbers: pd.Series) -> pd.Series:
    """Return a mask of the `numbers` that are typical sentinel values and also outliers.

    The only negative value of a column is a sentinel if it is repeated.
    """
    is_sentinel = numbers.astype(str).str.fullmatch(_FILL_VALUE_PATTERN, na=False)
    is_sentinel |= (
        (numbers < 0) & numbers.duplicated(keep=False) & (numbers[numbers < 0].nunique() == 1)
    )
    minimum, quartile, maximum = numbers[~is_sentinel].quantile([0, 0.25, 1])
    return is_sentinel & ((numbers < 2 * minimum - quartile) | (numbers > 2 * maximum - minimum))


def _regularize_rows(
    values: pd.DataFrame, times: pd.Series, notes: list[str]
) -> tuple[pd.DataFrame, Step]:
    """Sort `values` by `times`, and insert a row of NaN for each step that has no row."""
    reject_times(times, find_outliers(times), "is far from the other times")
    reject_times(times, _find_conflicts(values, times), "is the time of an earlier row too")
    if repeat_count := times.duplicated().sum():
        notes.append(f"Rows averaged with an earlier row of the same time: {repeat_count:,}.")
    values = values.groupby(times).mean()
    if times.dtype.kind == "M" and len(observed := values.iloc[:, 0].dropna()) >= 10:
        # Days of the week that never have a value, such as weekends, are not steps.
        values = values[values.index.day_of_week.isin(observed.index.day_of_week)]
    step, indices = infer_frequency(values.index) if len(values) > 1 else (1, pd.Index([0]))
    if not indices.is_unique or indices[-1] > 2 * len(indices):
        reject_times(times, find_reversals(times), "is out of order, among unevenly spaced times")
        notes.append("The times are not evenly spaced, so each row is treated as one step.")
    elif indices[-1] >= len(indices):
        grid = pd.Series(make_times_after(values.index[-1], -step, indices[-1])[::-1])
        all_times = pd.Series(values.index, indices).combine_first(grid)
        values = values.reindex(pd.Index(all_times, name=times.name))
    return values, step


def _find_conflicts(values: pd.DataFrame, times: pd.Series) -> pd.Series:
    """Return a mask of the rows that have the time of an earlier row, but other `values`."""
    is_conflict = times.duplicated() & ~pd.concat([times, values], axis=1).duplicated()
    if times.dtype.kind != "M" or times.dt.hour.nunique() <= 2:
        return is_conflict
    # The end of daylight saving time repeats one local hour a year, which is not a conflict.
    conflict_hours = times.dt.floor("h").where(is_conflict)
    return is_conflict & (conflict_hours.groupby(times.dt.year).transform("nunique") > 1)
