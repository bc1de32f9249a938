"""`cenn forecast`: forecast a column of a table with an LSTM."""

import json
import math
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from cenn.cli.console import print_message, show_progress
from cenn.cli.options import Overwrite, Workers
from cenn.cli.outputs import validate_output, write_csv
from cenn.files.atomic import atomic_path

if TYPE_CHECKING:
    from deep.jobs.forecasting import Forecast, Series

app = typer.Typer()

_JSON_METRICS = "rmse", "persistence_rmse", "seasonal_rmse", "seasonal_period"


@app.command()
def forecast_column(
    file: Annotated[Path, Argument(help="A CSV file with a header row.")],
    column: Annotated[str, Option(help="The column to forecast.")],
    inputs: Annotated[
        list[str] | None, Option("--input", help="An additional input column. Repeatable.")
    ] = None,
    horizon: Annotated[int, Option(min=1, help="The number of time steps to forecast.")] = 1,
    window: Annotated[
        int | None, Option(min=1, help="The number of past time steps to use; 24 by default.")
    ] = None,
    output: Annotated[
        Path | None, Option("-o", "--output", help="Save the forecast as CSV.")
    ] = None,
    plot: Annotated[Path | None, Option(help="Save a plot of the forecast.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print the result as JSON.")] = False,
    overwrite: Overwrite = False,
    time: Annotated[
        str | None,
        Option(
            help="The time column, or none for the file's order.  [default: the first of dates]"
        ),
    ] = None,
    day_first: Annotated[
        bool | None, Option("--day-first/--month-first", help="How to parse dates like 01/02/2024.")
    ] = None,
    decimal: Annotated[str | None, Option(help="The decimal separator: . or ,")] = None,
    encoding: Annotated[
        str | None, Option(help="The encoding of a non-Unicode file, such as cp1252.")
    ] = None,
    missing: Annotated[
        list[str] | None, Option(help="A missing-value marker, such as -99.99. Repeatable.")
    ] = None,
    seed: Annotated[int, Option(min=0, help="The random seed for the initial weights.")] = 0,
    workers: Workers = None,
) -> None:
    """Forecast a column with an LSTM, after scoring it on the last 20% of the series."""
    validate_output(output, [file], overwrite, plot=plot)
    from deep.jobs import forecasting

    series = forecasting.read_series(
        file,
        column,
        inputs or [],
        time=time,
        day_first=day_first,
        decimal=decimal,
        encoding=encoding,
        missing=missing or [],
    )
    for note in series.notes:
        print_message(note)
    with show_progress("Training, %", 100) as advance:
        result = forecasting.forecast(
            series,
            horizon,
            window=window,
            seed=seed,
            on_progress=lambda fraction: advance(100 * fraction),
        )

    print_message(_format_series_summary(series, result))
    rows = _make_table_rows(result)
    if as_json:
        print_message(_format_baseline_comparison(result))
        times, values, errors = zip(*rows[1:], strict=True)
        metrics = {name: getattr(result, name) for name in _JSON_METRICS}
        print(json.dumps(metrics | {"forecast": values, "times": times, "step_rmse": errors}))
    else:
        print(_format_baseline_comparison(result), end="\n" if output else "\n\n")
    if output:
        with atomic_path(output) as path, path.open("w", encoding="utf-8") as csv_file:
            write_csv(csv_file, rows)
    elif not as_json:
        write_csv(sys.stdout, rows)
    if plot:
        forecasting.plot_forecast(series, result, plot)


def _format_series_summary(series: Series, result: Forecast) -> str:
    target = series.values.iloc[:, 0]
    start, end = target.index[[0, -1]].astype(str)
    return (
        f"{target.name}: {len(target):,} steps from {start} to {end}, {target.isna().sum():,} of "
        f"them missing. The last {len(result.test):,} are the test set."
    )


def _format_baseline_comparison(result: Forecast) -> str:
    season = f"{result.seasonal_period} steps earlier"
    baselines = {
        "Repeating the last value": result.persistence_rmse,
        f"Repeating the value {season} (seasonal naive)": result.seasonal_value_rmse,
        f"Repeating the change {season} (seasonal naive)": result.seasonal_change_rmse,
    }
    lines = [f"One-step RMSE on the test: {result.rmse:.5g}."]
    for name, rmse in baselines.items():
        warning = "" if result.rmse < rmse else " The network does no better."
        lines.append(f"{name}: {rmse:.5g}.{warning}")
    return "\n".join(lines)


def _make_table_rows(result: Forecast) -> list[list[object]]:
    future = result.future
    times = future.index
    if times.dtype.kind == "M":
        # pandas omits the time of day if all timestamps are midnight, so include past timestamps.
        times = result.test.index[-2:].append(times).astype(str)[2:]
    errors = [None if math.isnan(error) else float(f"{error:.5g}") for error in result.errors]
    values = [float(f"{value:.10g}") for value in future]
    header = [result.test.index.name, future.name, "test_rmse"]
    return [header, *map(list, zip(times.tolist(), values, errors, strict=True))]
