import numpy as np
import pandas as pd

from deep.jobs.forecasting import Series, forecast


def test_forecast_does_not_depend_on_later_values(rng):
    values = pd.DataFrame(rng.normal(size=(60, 2)).cumsum(axis=0), columns=["y", "other"])
    values.iloc[[20, 47]] = np.nan
    changed = values.copy()
    changed.iloc[48:] += 1000  # These rows are the test set.
    first, second = (forecast(Series(frame, 1, []), horizon=3).test for frame in (values, changed))
    assert first.index[0] == 48
    assert first.iloc[0] == second.iloc[0]
    assert first.iloc[1] != second.iloc[1]


def test_forecast_learns_from_newest_rows(rng):
    days = pd.date_range("2021-01-04", periods=72 * 7)
    busy_weekdays = np.repeat([1, 4], [59 * 7, 13 * 7])  # The change lies in the test set.
    values = 100 + 100 * (days.day_of_week == busy_weekdays) + rng.normal(0, 4, len(days))
    series = Series(pd.DataFrame({"y": values}, days), pd.Timedelta(days=1), [])
    future = forecast(series, horizon=7, window=8).future
    np.testing.assert_allclose(future, [100, 100, 100, 100, 200, 100, 100], atol=20)
