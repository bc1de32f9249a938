import numpy as np
import pandas as pd
import pytest
from hypothesis import given, reject
from hypothesis import strategies as st

from cenn import CennError
from deep.jobs.forecasting import read_series

pytestmark = pytest.mark.filterwarnings("error")

DAYS = pd.date_range("1995-01-03", periods=20)
VALUES = (np.arange(20) - 4) * 310.25
NUMBER_STYLES = [
    str,
    lambda value: str(value).replace(".", ","),
    "{:,.2f}".format,
    lambda value: f"{value:_.2f} €".replace(".", ",").replace("_", "."),
    lambda value: f"{value:_.2f}".replace("_", "\u202f").replace("-", "\u2212"),
    "{:.6E}".format,
]
DATE_STYLES = ["%Y-%m-%d", "%d.%m.%Y", "%m/%d/%Y", "%d/%m/%y", "%d-%b-%y", "%B %d, %Y", "%Y%m%d"]


@pytest.fixture(scope="module")
def read_csv_text(tmp_path_factory):
    path = tmp_path_factory.mktemp("tables") / "table.csv"

    def write_and_read_series(text, *inputs, file_encoding="utf-8", column="sales", **options):
        path.write_bytes(text.encode(file_encoding))
        return read_series(path, column, inputs, **options)

    return write_and_read_series


def format_table(times, header="Date,Sales", separator=",", values=None):
    rows = zip(times, values or range(len(times)), strict=True)
    return "\n".join([header, *(f"{time}{separator}{value}" for time, value in rows)])


@given(
    st.sampled_from(",;\t|"),
    st.sampled_from(NUMBER_STYLES),
    st.sampled_from(DATE_STYLES),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    st.sampled_from(["", "Sales\n\n", "Sales, by day; 1995\n# exported\n"]),
    st.sampled_from(["", "Total{}123", "Source: the shop, its till; us"]),
    st.booleans(),
)
def test_read_series_parses_common_csv_dialects(
    read_csv_text, separator, number, date, encoding, newline, title, footer, newest_first
):
    frame = pd.DataFrame({"Date": DAYS.strftime(date), " SALES": map(number, VALUES.tolist())})
    text = frame[:: -1 if newest_first else 1].to_csv(
        sep=separator, index=False, lineterminator="\n"
    )
    text = title + text + footer.format(separator)
    series = read_csv_text(text.replace("\n", newline), file_encoding=encoding)
    assert series.values.index.tolist() == DAYS.tolist()
    assert series.values["SALES"].tolist() == VALUES.tolist()


@given(st.text('Sale,;"\n\0 -/.:0123456789', max_size=80))
def test_arbitrary_text_is_parsed_or_raises_cenn_error(read_csv_text, text):
    try:
        series = read_csv_text("Date,Sales\n2020-01-01,1\n" + text)
    except CennError as error:
        assert "table.csv" in str(error)
        reject()  # Hypothesis fails the test if too few examples reach the assertion.
    assert series.values.loc["2020-01-01", "Sales"] == 1


@pytest.mark.parametrize(
    ("times", "expected_time"),
    [
        (["1960-10", "1960-11", "1960-12"], "1961-01-01"),
        (["Oct-98", "Nov-98", "Dec-98"], "1999-01-01"),
        (["10/1998", "11/1998", "12/1998"], "1999-01-01"),
        (["1998M10", "1998M11", "1998M12"], "1999-01-01"),
        (["2015-M10", "2015-M11", "2015-M12"], "2016-01-01"),
        (["2015m10", "2015m11", "2015m12"], "2016-01-01"),
        (["2020-Q2", "2020-Q3", "2020-Q4"], "2021-01-01"),
        (["2020q1", "2020q2", "2020q3"], "2020-10-01"),
        (["Q2 2020", "Q3 2020", "Q4 2020"], "2021-01-01"),
        (["2020-W01", "2020-W02", "2020-W03"], "2020-01-20"),
        (["2023-12-31", "2024-01-31", "2024-02-29"], "2024-03-31"),
        (["2024-01-03", "2024-01-04", "2024-01-05"], "2024-01-06"),
        (pd.bdate_range("2024-01-01", periods=10).date, "2024-01-15"),
        (
            ["2024-03-31T00:00+01:00", "2024-03-31T01:00+01:00", "2024-03-31T03:00+02:00"],
            "2024-03-31 02:00:00+00:00",
        ),
        (["1/13/2024 11:00 PM", "1/14/2024 12:00 AM", "1/14/2024 1:00 AM"], "2024-01-14 02:00:00"),
        (pd.bdate_range("2024-03-04", "2024-04-12", tz="Europe/Berlin"), "2024-04-15"),
        (pd.bdate_range("2024-03-04", "2024-04-12", tz="America/Denver"), "2024-04-15"),
        (pd.date_range("2024", periods=6, freq="MS", tz="Australia/Sydney"), "2024-07-01"),
        (
            pd.bdate_range("2024-03-04", "2024-04-12", tz="Europe/London")
            .tz_convert("UTC")
            .strftime("%FT%TZ"),
            "2024-04-14 23:00:00+00:00",
        ),
        (pd.bdate_range("2023-12-31", periods=15, freq="C", weekmask="1111001").date, "2024-01-21"),
        ([f"2023-03-25 0{hour}:00:00 GMT-5" for hour in range(3)], "2023-03-25 08:00:00+00:00"),
        ([f"2023-03-25 0{hour}:00 UTC+0530" for hour in range(3)], "2023-03-24 21:30:00+00:00"),
        ([f"2023-03-25 0{hour}:00 +530" for hour in range(3)], "2023-03-24 21:30:00+00:00"),
        ([f"2023-03-25 0{hour}:00:00 EST" for hour in range(3)], "2023-03-25 03:00:00"),
        (["Oct-49", "Nov-49", "Dec-49"], "1950-01-01"),
        (["Oct-38", "Nov-38", "Dec-38"], "2039-01-01"),
        (["Mon 1st July 2024", "Tue 2nd July 2024", "Wed 3rd July 2024"], "2024-07-04"),
        ([45292, 45293, 45294], "2024-01-04"),
        ([2001, 2002, 2003], "2004"),
        (pd.date_range("2020", periods=24, freq="MS").strftime("%d/%m/%Y"), "2022-01-01"),
    ],
)
def test_future_time_follows_inferred_frequency(read_csv_text, times, expected_time):
    series = read_csv_text(format_table(times))
    assert series.values["Sales"].tolist() == list(range(len(times)))
    assert series.get_future_times(1).astype(str)[0] == expected_time


@pytest.mark.parametrize(
    ("header", "pattern"),
    [
        ("Year,Month,Day,Hour", "%Y,%b,%d,%H"),
        ("Day,Clock", "%d.%m.%Y,%H:%M"),
        ("Date,Hour", "%F,%H"),
        ("Year,Month,Day,Hour", "%y,%m,%d,%H"),
    ],
)
def test_time_components_in_separate_columns_are_combined(read_csv_text, header, pattern):
    hours = pd.date_range("2024-01-13 20:00", periods=9, freq="h")
    series = read_csv_text(format_table(hours.strftime(pattern), f"{header},Sales"))
    assert series.values.index.tolist() == hours.tolist()


def test_nanosecond_timestamps_are_rounded_to_microseconds(read_csv_text):
    times = pd.date_range("2020-01-01 00:00:00.000000250", periods=9, freq="250ms")
    assert read_csv_text(format_table(times)).values.index.tolist() == times.round("us").tolist()
    with pytest.raises(CennError, match="Line 11: '9999-12-31'"):
        read_csv_text(format_table([*times, "9999-12-31"]))


@pytest.mark.parametrize("step", [1, -1])
def test_year_and_week_columns_are_ordered_as_dates(read_csv_text, step):
    mondays = pd.date_range("2020-12-07", periods=9, freq="7D")  # 2020 has a week 53.
    text = format_table(mondays.strftime("%G,%V")[::step], "year,week,Sales")
    assert read_csv_text(text).values["Sales"].to_dict() == dict(
        zip(mondays[::step], range(9), strict=True)
    )


def test_repeating_numbers_never_reorder_rows(read_csv_text):
    weeks = [51, 52, 1, 2, 3]
    assert read_csv_text(format_table(weeks, "week,Sales")).values["Sales"].tolist() == [*range(5)]
    with pytest.raises(CennError, match=r"Line 4: '1' .* out of order"):
        read_csv_text(format_table(weeks, "week,Sales"), time="week")


def test_time_none_keeps_order_of_file(read_csv_text):
    text = format_table(["2020-01-03", "2020-01-01", "unknown"])
    assert read_csv_text(text, time="none").values["Sales"].to_dict() == {1: 0, 2: 1, 3: 2}


def test_commented_header_and_float_year_are_read(read_csv_text):
    series = read_csv_text("# year month sales error\n2023.0 12.0 5 0.1\n2024.0 1.0 6 0.2\n")
    assert series.values["sales"].to_dict() == {pd.Timestamp("2023-12"): 5, pd.Timestamp("2024"): 6}


def test_flagged_values_are_read(read_csv_text):
    text = "Station 7\nyyyy  mm  sales\n  degC m3\n2023  11  1.5\n2023  12  2.5*\n2024   1  3.5#\n"
    series = read_csv_text(text)
    assert series.values["sales"].tolist() == [1.5, 2.5, 3.5]
    assert series.get_future_times(1)[0] == pd.Timestamp("2024-02-01")
    assert series.notes == ["Skipped lines around the data: 3."]


@pytest.mark.parametrize("labels", [["#a", "b", "# c"], ["Total"] * 3, ["Sales", "x", "Sales"]])
def test_label_never_drops_row(read_csv_text, labels):
    times = [f"{label},{day}" for label, day in zip(labels, DAYS.date, strict=False)]
    assert read_csv_text(format_table(times, ",Date,Sales")).values["Sales"].tolist() == [0, 1, 2]


def test_missing_values_and_rows_become_nan(read_csv_text):
    series = read_csv_text(
        format_table(DAYS.date[[0, 1, 2, 3, 5, 6, 7]], values=["", 1, "NA", 3, 5, "-", 7])
    )
    assert series.values.index.tolist() == DAYS[1:8].tolist()
    np.testing.assert_equal(series.values["Sales"].values, [1, np.nan, 3, np.nan, 5, np.nan, 7])


@pytest.mark.parametrize("has_empty_rows", [True, False])
def test_business_day_series_has_nan_only_on_holidays(read_csv_text, has_empty_rows):
    days = pd.date_range("2022-01-03", "2022-01-21")
    rows = [(day.date(), "." if day.weekday() > 4 or day.day == 10 else day.day) for day in days]
    times, values = zip(*(row for row in rows if has_empty_rows or row[1] != "."), strict=True)
    series = read_csv_text(format_table(times, values=values))
    assert series.values.index.tolist() == pd.bdate_range(days[0], days[-1]).tolist()
    assert series.values["Sales"].isna().tolist() == [row == 5 for row in range(15)]
    assert series.get_future_times(1)[0] == pd.Timestamp("2022-01-24")


@pytest.mark.parametrize(
    "fill_value", ["-99.99", "-999.0", "9999", "999.9", "-1", "-200", "9.96921e36"]
)
def test_fill_value_raises_until_missing_is_set(read_csv_text, fill_value):
    text = format_table(
        DAYS.date, values=[fill_value if n in (3, 7) else 400 + n for n in range(20)]
    )
    with pytest.raises(CennError, match=f"Line 5: '{fill_value}' .* fill value.*--missing"):
        read_csv_text(text)
    for marker in fill_value, float(fill_value):
        assert np.flatnonzero(
            read_csv_text(text, missing=[marker]).values["Sales"].isna()
        ).tolist() == [3, 7]
    assert read_csv_text(text, missing=["none"]).values["Sales"].iloc[3] == float(fill_value)


@pytest.mark.parametrize(
    "values",
    [[99.99, 80, 95, 60], [-1, 0, 12, 25, 7, -1], [400, 0, 410, 0], [10, 11, 5000], [9, 8, -300]],
)
def test_valid_extreme_values_are_preserved(read_csv_text, values):
    assert (
        read_csv_text(format_table(DAYS.date[: len(values)], values=values))
        .values["Sales"]
        .tolist()
        == values
    )


def test_integer_times_include_missing_steps(read_csv_text):
    index = read_csv_text(format_table([2001, 2002, 2003, 2005], "Year,Sales")).values.index
    assert index.astype(str).tolist() == ["2001", "2002", "2003", "2004", "2005"]


def test_duplicate_times_are_averaged_only_for_daylight_saving(read_csv_text):
    hours = pd.date_range("2024-10-25", periods=99, freq="h", tz="Europe/Berlin").tz_localize(None)
    assert read_csv_text(format_table(hours)).values["Sales"]["2024-10-27 02:00"] == 50.5
    with pytest.raises(CennError, match=r"Line 53: .* time of an earlier row"):
        read_csv_text(format_table(pd.date_range("2024", periods=99).date[np.r_[:51, 50, 52:99]]))


def test_missing_markers_do_not_apply_to_time_columns(read_csv_text):
    values = read_csv_text(
        "Year,Month,Sales\n2020,1,5\n2020,2,1\n2020,3,x\n2020,4,7", missing=[1, "X"]
    ).values
    np.testing.assert_equal(values["Sales"].values, [5, np.nan, np.nan, 7])


@given(
    st.sampled_from(["D", "B", "W", "MS"]),
    st.sampled_from([0, 1, 30, 58, 59]),
    st.sampled_from([-100, -1, 1, 9]),
    st.sampled_from([1, -1]),
)
def test_mistyped_year_error_reports_line(read_csv_text, frequency, row, years, order):
    times = list(pd.date_range("2023-02-01", periods=60, freq=frequency)[::order])
    times[row] += pd.DateOffset(years=years)
    with pytest.raises(CennError) as error:
        read_csv_text(format_table([time.date() for time in times]))
    # The message has the mistyped date, or the line that is out of order after it.
    assert f"'{times[row].date()}'" in str(error.value) or f"Line {row + 3}:" in str(error.value)


def test_consecutive_mistyped_years_error_reports_first_line(read_csv_text):
    days = pd.date_range("2023-06-01", periods=200).strftime("%F")
    with pytest.raises(CennError, match=r"Line 32: '2032-07-01' .* is far"):
        read_csv_text(format_table([day.replace("2023-07", "2032-07") for day in days]))


@pytest.mark.parametrize(
    "order",
    [
        np.r_[30:60, :30],  # Two exports are concatenated.
        np.r_[:10, 11:40, 10, 40:60],  # One row is out of order.
        np.r_[:40, 35:60],  # Two exports overlap.
        np.r_[:30, 50:60],  # Twenty rows are missing.
        np.random.default_rng(0).permutation(60),
    ],
)
def test_valid_times_are_accepted_in_any_order(read_csv_text, order):
    days = pd.date_range("2023", periods=60)
    sales = read_csv_text(format_table(days.date[order], values=list(order))).values["Sales"]
    assert sales.dropna().to_dict() == {days[row]: row for row in order}


def test_header_detection_distinguishes_numeric_names_from_data(read_csv_text):
    assert read_csv_text("0,1\n5,7\n9,8", column="1").values["1"].tolist() == [7, 8]
    assert read_csv_text("Day,2019,2020\n1,5,7\n2,9,8", column="2020").values["2020"].tolist() == [
        7,
        8,
    ]
    with pytest.raises(CennError, match=r"no column '3'.*Month,Sales"):
        read_csv_text("Month,Sales\n1,7\n3,8\n4,9", column="3")


def test_single_column_is_not_split_at_decimal_commas(read_csv_text):
    assert read_csv_text("Sales\n1,5\n2\n3,25\n").values["Sales"].tolist() == [1.5, 2, 3.25]


def test_categorical_input_is_one_hot_encoded(read_csv_text):
    values = read_csv_text("Wind,Sales\nN,1\ns,2\nS,3", "wind").values
    assert values.to_dict("list") == {"Sales": [1, 2, 3], "Wind=n": [1, 0, 0], "Wind=s": [0, 1, 1]}


def test_options_resolve_ambiguous_formats(read_csv_text):
    text = format_table(["01/02/2024", "02/02/2024", "03/02/2024"], "Date;Café", ";", ["1.250"] * 3)
    options = {"file_encoding": "cp1252", "column": "Café"}
    for option_name, option in [
        ("--encoding", {"encoding": "cp1252"}),
        ("--decimal", {"decimal": ","}),
        ("--day-first", {"day_first": True}),
    ]:
        with pytest.raises(CennError, match=option_name):
            read_csv_text(text, **options)
        options |= option
    assert (
        read_csv_text(text, **options).values["Café"].to_dict()[pd.Timestamp("2024-02-03")] == 1250
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("Date,Sales\n", "must contain numbers"),
        ("Title\nDate,Cost\n2020-01-01,1", "no column 'sales'.*Date,Cost"),
        ("Sales,Sales\n1,2", "more than one column"),
        (format_table(DAYS.date[:3], values=[1, "lots", 3]), "Line 3: 'lots'"),
        (
            format_table(DAYS.date[:3], values=[1, 2, "3,5"]),
            "Line 4: '5' .* beyond the last field",
        ),
        (
            format_table(["2020-02-27", "2020-02-28", "2020-02-30"]),
            "Line 4: '2020-02-30' .* is not a date",
        ),
        (
            format_table(["13/01/2020", "14/01/2020", "01/15/2020"]),
            "Line 4: .* is not a date",
        ),
        (format_table(pd.date_range("2015-01-20", periods=20).strftime("%y-%m-%d")), "four digits"),
        (format_table(["2015-H1", "2015-H2", "2016-H1"]), "Line 2: '2015-H1' .* is not a date"),
        (format_table(["2015Q3", "2015Q4", "2015Q5"]), "Line 4: '2015Q5' .* is not a date"),
        (format_table(["2015S1", "2015S2", "2016S1"]), "Line 2: '2015S1' .* is not a date"),
        ("2015;01;5.7\n2015;02;9.6", "a header row must name it"),
        ("Berlin,2015-01-01,5.7\nBerlin,2015-01-02,9.6", "a header row must name it"),
        (format_table(DAYS.date[:3], values=[1, "***", 2]), "Line 3.*--missing"),
        (format_table(DAYS.date.repeat(2)), "Line 3: .* time of an earlier row"),
        (
            format_table(pd.date_range("2020", periods=48, freq="h").strftime("%m/%d/%Y %R")),
            "ambiguous",
        ),
        (format_table(["Jan 29", "Jan 30", "Jan 31"]), "Line 2: 'Jan 29' .* with a year"),
        (format_table(["10:00", "11:00", "12:00"], "Time,Sales"), "Line 2: '10:00' .* with a year"),
        (format_table(["9999-12-29", "9999-12-30", "9999-12-31"]), "Line 2: .* 1000 to 2999"),
        (format_table(["2020-01-01 01:00 EST", "2020-01-01 02:00 PST"]), "Line 3: .* time zone"),
        (format_table(DAYS.date[:3], values=[1, 2, "3 (p)"]), r"Line 4: '3 \(p\)'"),
        ("Date,Sales\n2020-01-01,1\n#2020-01-02 x,2\n2020-01-03,3", "Line 3: '#2020"),
        ('Note,Sales\n"a\nb",1\n\nc,x2', "Line 5: 'x2'"),
        ('Note,Sales\na,1\n"b,2\nc,3', "quote in or above line 3"),
    ],
)
def test_invalid_table_error_reports_cause(read_csv_text, text, message):
    with pytest.raises(CennError, match=message):
        read_csv_text(text)


@pytest.mark.parametrize(
    "style",
    ["%Y%m%dT%H%M%S", "%Y%m%dT%H%M", "%Y-%m-%dT%H", "%Y-%m-%d %I %p", "%a %b %d %H:%M:%S %Y"],
)
def test_times_of_day_are_read_in_other_notations(read_csv_text, style):
    hours = pd.date_range("2021-03-13 09:00", periods=20, freq="h")
    text = pd.DataFrame({"time": hours.strftime(style), "sales": VALUES}).to_csv(index=False)
    assert read_csv_text(text).values.index.tolist() == hours.tolist()


@pytest.mark.parametrize(
    ("header", "style", "frequency"), [("yr,wk", "%G,%V", "7D"), ("year,doy", "%Y,%j", "D")]
)
def test_year_is_joined_with_its_subdivision(read_csv_text, header, style, frequency):
    dates = pd.date_range("2020-12-21", periods=20, freq=frequency)
    rows = "".join(f"{date:{style}},{index}\n" for index, date in enumerate(dates))
    assert read_csv_text(f"{header},sales\n{rows}").values.index.tolist() == dates.tolist()


def test_number_notations_combine(read_csv_text):
    series = read_csv_text("step,sales\n1,5 *\n2,$(6)\n3,(7) €\n")
    assert series.values["sales"].tolist() == [5, -6, -7]
