"""Selection and parsing of the time columns of a table.

Dates are parsed with explicit formats, because pandas' general parser fills in what a date omits
from the current day, and inverts the sign of an offset such as GMT-5.
"""

import re

import pandas as pd

from deep.jobs.forecasting.table import (
    Substitutions,
    apply_substitutions,
    find_column,
    normalize_name,
    reject_cells,
)

_NAME_ALIASES = {
    **dict.fromkeys(["yyyy", "yy", "yr"], "year"),
    **dict.fromkeys(["mm", "mo"], "month"),
    **dict.fromkeys(["ww", "wk"], "week"),
    **dict.fromkeys(["dd", "dy"], "day"),
    **dict.fromkeys(["hh", "hr"], "hour"),
}
_TIME_NAMES = ["date", "datetime", "timestamp", "year", "time", "t", "step"]
# Maps the columns that subdivide a year to their format, in order of precedence.
_YEAR_SUBDIVISIONS = {
    ("month", "day"): "-",
    ("week",): "-W",
    ("month",): "-",
    ("quarter",): "-Q",
    ("doy",): "-D",
}

_MONTH = (
    r"\b(JAN|FEB|MAR|APR|MAY|JUN|JUL|AUG|SEP|OCT|NOV|DEC)"
    r"(?:R?UARY|CH|IL|E|Y|UST|T|T?EMBER|OBER)?\b"
)
_DATE_PATTERN = (
    r"(?i)\d[./-] ?\d\d?[./-] ?\d|^\d{4}(?:[-/]\d\d?|[-/ ]?[HMQSW]\d\d?)$|^\d\d?[-/]\d{4}$"
    rf"|^Q\d\W?\d{{4}}|^\d{{8}}[T ]|{_MONTH}\W+\d|\d\W+{_MONTH}"
)
_COMPACT_DATE_PATTERN = r"(?:19|20)\d\d(?:0[1-9]|1[0-2])(?:[0-3]\d)?"
# These substitutions convert the other notations of a time of day to that of `_TIMESTAMP_PATTERN`.
_CLOCK_SUBSTITUTIONS: Substitutions = {
    r"(?<=\dT)(\d\d)(\d\d)(\d\d)?": lambda match: ":".join(match.groups("00")),  # T0930
    r"(?i)(?<=\dT)\d\d(?![\d:])|(?<=\s)\d\d?(?=\s*[AP]M)": r"\g<0>:00",  # T09 and 9 AM
    r"( \d\d:\d\d:\d\d(?: [A-Z]+)?)( \d{4})$": r"\2\1",  # Mar 13 09:30:00 2021
}
_TIMESTAMP_PATTERN = (
    r"^(?P<date>.*?)(?:[T\s]+(?P<hour>[01]?\d|2[0-4])(?::(?P<minute>[0-5]?\d))"
    r"(?::(?P<second>[0-5]?\d(?:\.\d+)?))?\s*(?P<meridiem>[AP]M)?\s*"
    r"(?:(?P<utc>Z|UTC|GMT)?(?:(?P<sign>[-+])(?P<offset_hour>\d\d??):?(?P<offset_minute>\d\d)?)?"
    r"|(?P<zone>[A-Z]{3,5})))?$"
)
# These substitutions, in order, convert an upper-case date to one of `_DATE_FORMATS`.
_SUBSTITUTIONS: Substitutions = {
    r"^(?:MON|TUE|WED|THU|FRI|SAT|SUN)[A-Z]*|(?<=\d)(?:ST|ND|RD|TH)\b": "",
    _MONTH: r"\1",
    r"^\W+|\W+$": "",
    r"^(\d\d?\W+\w+\W+|[A-Z]{3}\W+\d\d?\W+|[A-Z]{3}[-'])(\d\d)$": (
        lambda match: match[1] + _expand_year(match[2])
    ),
    r"\W+": "-",
    r"^(\d{4})(\d\d)(\d\d)$": r"\1-\2-\3",
    r"^(\d{4})-?M?(\d\d?)$": r"\1-\2",
    r"^(Q\d)-?(\d{4})$": r"\2\1",
    r"^(\d{4})-?Q+([1-4])$": lambda match: f"{match[1]}-{3 * int(match[2]) - 2}",
    r"^(\d{4})-?W+(\d\d?)$": r"\1-W\2-1",
}
_DATE_FORMATS = [
    *("%Y-%m-%d", "%Y-%m", "%m-%Y", "%G-W%V-%u", "%Y-D%j"),
    *("%d-%b-%Y", "%b-%d-%Y", "%Y-%b-%d", "%b-%Y", "%Y-%b"),
]
_YEAR_LAST_FORMATS = {True: ["%d-%m-%Y"], False: ["%m-%d-%Y"], None: ["%d-%m-%Y", "%m-%d-%Y"]}


def read_times(table: pd.DataFrame, time: str | None, day_first: bool | None) -> pd.Series | None:
    """Return the date or number of each row of `table`, or None if it has no time column.

    Unless `time` names it, the time is the first column of dates, or else the year column with its
    subdivisions, or else a column with one of `_TIME_NAMES`, or else a first column that counts.
    """
    names = [_NAME_ALIASES.get(name, name) for name in map(normalize_name, table)]
    columns = {name: table.iloc[:, names.index(name)] for name in names}
    candidates = [find_column(table, time)] if time else list(columns.values())
    dates = next(filter(_is_date_column, candidates), None if time else _join_dates(columns))
    if dates is not None:
        return _parse_timestamps(_append_time_of_day(dates, columns), day_first)
    named_columns = (
        candidates if time else [columns[name] for name in _TIME_NAMES if name in columns]
    )
    for cells in named_columns or filter(_is_counter, candidates[:1]):
        return _parse_time_numbers(cells)
    return None


def reject_times(cells: pd.Series, is_invalid: pd.Series, problem: str) -> None:
    """Call `reject_cells` with `problem` and the options that select other times."""
    remedy = (
        "Correct it, select a column with --time, or pass --time none to keep the file's order."
    )
    reject_cells(cells, is_invalid, f"{problem}. {remedy}")


def _is_date_column(cells: pd.Series) -> bool:
    return any(re.search(_DATE_PATTERN, cell) for cell in cells.dropna().iloc[:1]) or all(
        re.fullmatch(_COMPACT_DATE_PATTERN, cell) for cell in cells.fillna("")
    )


def _is_counter(cells: pd.Series) -> bool:
    return set(pd.to_numeric(cells, errors="coerce").astype(float).diff().iloc[1:]) in ({1}, {-1})


def _expand_year(year: str) -> str:
    """Return the year from 1940 to 2039 that ends in the two digits `year`."""
    return str(1940 + (int(year) - 40) % 100)


def _join_dates(columns: dict[str, pd.Series]) -> pd.Series | None:
    """Join the year column and its subdivisions into dates, or return None without them."""
    for names, separator in _YEAR_SUBDIVISIONS.items():
        if {"year", *names} <= columns.keys():
            years, *parts = (columns[name].str.removesuffix(".0") for name in ("year", *names))
            years = years.str.replace(r"^\d\d?$", lambda year: _expand_year(year[0]), regex=True)
            return years.str.cat(parts, separator).rename("time")
    return None


def _append_time_of_day(dates: pd.Series, columns: dict[str, pd.Series]) -> pd.Series:
    """If `dates` repeat, append the column of times of day, or the hour, minute and second."""
    clocks = [cells for cells in columns.values() if re.match(r"\d\d?:\d\d", str(cells.iloc[0]))]
    if "hour" in columns:
        minutes, seconds = columns.get("minute", "00"), columns.get("second", "00")
        clock = columns["hour"] + ":" + minutes + ":" + seconds
        clocks.append(clock.str.replace(".0:", ":"))  # An hour or a minute can be a float.
    if dates.is_unique or dates.str.contains(":").any() or not clocks:
        return dates
    return (dates + " " + clocks[0]).rename("time")


def _parse_time_numbers(cells: pd.Series) -> pd.Series:
    numbers = pd.to_numeric(cells.str.replace(",", "."), errors="coerce")
    reject_times(
        cells, ~numbers.abs().lt(2**63).fillna(False), "is not a number or a date with a year"
    )
    reject_times(cells, find_reversals(numbers), "is out of order, and only dates are sorted")
    if normalize_name(cells.name).startswith("date") and numbers.between(10_000, 80_000).all():
        # Spreadsheets store a date as its number of days since this origin.
        return pd.to_datetime(numbers.astype(float), unit="D", origin="1899-12-30").dt.round("s")
    return numbers.astype(float if (numbers % 1).any() else int)


def find_reversals(times: pd.Series) -> pd.Series:
    """Return a mask of the `times` that step against the direction of most of the others."""
    return min(times < times.shift(), times > times.shift(), key=pd.Series.sum)


def _parse_timestamps(cells: pd.Series, day_first: bool | None) -> pd.Series:
    """Parse `cells`, each a date with an optional time of day and time zone, to microseconds."""
    fields = cells.str.extract(_TIMESTAMP_PATTERN, re.IGNORECASE)
    if fields.hour.hasnans:
        text = apply_substitutions(cells, _CLOCK_SUBSTITUTIONS)
        fields = text.str.extract(_TIMESTAMP_PATTERN, re.IGNORECASE)
    dates = _parse_dates(fields.date.rename(cells.name), day_first)
    zones = fields.zone.fillna("").mask(fields.utc.notna() | fields.sign.notna(), "UTC")
    reject_times(cells, zones != zones.iloc[0], "has another time zone than the first row")

    numbers = fields.filter(regex="hour|minute|second").astype(float).fillna(0)
    meridiem_hours = fields.meridiem.str.upper().map({"AM": 0, "PM": 12})
    hours = (numbers.hour % 12 + meridiem_hours).fillna(numbers.hour)
    seconds = 3600 * hours + 60 * numbers.minute + numbers.second
    offsets = 3600 * numbers.offset_hour + 60 * numbers.offset_minute
    # A series whose rows all have the same local time of day keeps its local dates.
    if zones.iloc[0] == "UTC" and not (seconds.nunique() == 1 and offsets.any()):
        dates = dates.dt.tz_localize("UTC")
        seconds -= offsets.mask(fields.sign.isin(["-"]), -offsets)
    return dates + (seconds * 10**6).round().astype(int).to_numpy("timedelta64[us]")


def _parse_dates(cells: pd.Series, day_first: bool | None) -> pd.Series:
    """Parse `cells` with the one format that fits all of them."""
    unique_cells = cells.drop_duplicates()
    text = apply_substitutions(unique_cells.str.upper(), _SUBSTITUTIONS)
    results = [
        pd.to_datetime(text, format=date_format, errors="coerce")
        for date_format in _YEAR_LAST_FORMATS[day_first] + _DATE_FORMATS
    ]
    # If the day and the month fit in either order, a field that is always 1 is the day,
    # unless dates repeat: hourly rows of 01/01 to 01/12 are not monthly.
    dates, other_dates, *_ = sorted(
        results, key=lambda dates: (dates.isna().sum(), not dates.dt.is_month_start.all())
    )
    reject_times(
        unique_cells,
        ~dates.dt.year.between(1000, 2999),
        "is not a date with a year from 1000 to 2999, in a supported format that all rows share",
    )
    is_monthly = cells.is_unique and dates.dt.is_month_start.all()
    reject_cells(
        unique_cells,
        (dates != other_dates) & (not other_dates.hasnans and not is_monthly),
        "is ambiguous. Pass --day-first or --month-first.",
    )
    reject_times(
        unique_cells,
        find_reversals(dates) & ~unique_cells.str.contains(r"\d{4}"),
        "is out of order if its year is last, so the years need four digits",
    )
    return cells.map(dates.set_axis(unique_cells))
