import json

import numpy as np
import pandas as pd
import pytest

MONTHS = np.arange(126)
SEASONAL_GROWTH = 100 * 1.01**MONTHS * (1 + 0.2 * np.sin(MONTHS * np.pi / 6))


@pytest.fixture
def run_forecast(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run_forecast(columns, *options):
        table = pd.DataFrame(columns)
        table.index = pd.date_range("2000", periods=len(table), freq="MS", name="Month")
        table.to_csv("in.csv")
        return cli("forecast", "in.csv", "--column", table.columns[0], *options)

    return run_forecast


def test_forecast_extrapolates_seasonal_growth(run_forecast, tmp_path):
    options = "--horizon", 6, "--json", "-o", "out.csv", "--plot", "out.png"
    report = json.loads(run_forecast({"=y$^$": SEASONAL_GROWTH[:120]}, *options).out)
    assert report["persistence_rmse"] == pytest.approx(
        np.sqrt(np.mean(np.diff(SEASONAL_GROWTH[95:120]) ** 2))
    )
    changes = np.diff(SEASONAL_GROWTH[:120])
    assert report["seasonal_period"] == 12
    assert report["seasonal_rmse"] == pytest.approx(
        np.sqrt(np.mean((changes[-24:] - changes[-36:-12]) ** 2))
    )
    assert report["rmse"] < report["persistence_rmse"] / 3
    assert report["forecast"] == pytest.approx(SEASONAL_GROWTH[120:], rel=0.05)
    saved = pd.read_csv("out.csv")
    assert saved["'=y$^$"].tolist() == report["forecast"]
    assert saved["Month"].tolist() == report["times"] == [f"2010-0{n}-01" for n in range(1, 7)]
    assert (tmp_path / "out.png").stat().st_size > 10_000


def test_leading_indicator_reduces_error_only_as_input(run_forecast, rng):
    noise = rng.normal(size=301)
    columns = {"y": noise[:-1], "lead": noise[1:]}
    univariate, multivariate = (
        run_forecast(columns, "--json", "--window", 4, *extra)
        for extra in [(), ("--input", "lead")]
    )
    assert json.loads(univariate.out)["rmse"] > 0.8
    assert json.loads(multivariate.out)["rmse"] < 0.4


def test_report_says_when_seasonal_baseline_wins(run_forecast):
    lines = run_forecast({"y": np.tile([1, 9, 2, 4, 7], 8)}).out.splitlines()
    assert "no better" not in lines[1]
    assert lines[2].endswith("5 steps earlier (seasonal naive): 0. The network does no better.")


def test_constant_series_with_missing_value_is_forecast(run_forecast):
    result = run_forecast({"y": [5.0] * 10 + [-99.99] + [5.0] * 10}, "--missing", "-99.99")
    assert result.status == 0 and "Repeating the last value: 0." in result.out
    assert float(result.out.splitlines()[-1].split(",")[1]) == pytest.approx(5)


@pytest.mark.parametrize(
    ("row_count", "options", "message"),
    [
        (10, (), "at least 20"),
        (50, ("--horizon", 30), "from 1 to 20"),
        (50, ("-o", "in.csv", "--overwrite"), "would be overwritten"),
        (50, ("--plot", "kept.png"), "--overwrite"),
        (50, ("--input", "z"), "no column 'z'"),
    ],
)
def test_invalid_arguments_are_rejected(run_forecast, tmp_path, row_count, options, message):
    (tmp_path / "kept.png").write_text("mine")
    result = run_forecast({"y": SEASONAL_GROWTH[:row_count]}, *options)
    assert result.status and message in result.err and not result.out
