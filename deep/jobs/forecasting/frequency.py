"""Inference of the frequency of a series, and detection of outliers among its times."""

import numpy as np
import pandas as pd

type Step = float | pd.Timedelta | pd.offsets.BaseOffset
_DAY = pd.Timedelta(days=1)
_MONTH = 30.44 * _DAY


def make_times_after(time: float | pd.Timestamp, step: Step, count: int) -> pd.Index:
    """Return the `count` times that follow `time` at intervals of `step`."""
    if isinstance(time, pd.Timestamp):
        return pd.date_range(time + step, periods=count, freq=step)
    return pd.Index(time + step * np.arange(1, count + 1))


def infer_frequency(times: pd.Index) -> tuple[Step, pd.Index]:
    """Return the median step between the sorted, distinct `times`, and each time's step index."""
    step = times.to_series().diff().quantile(0.5, "lower")
    if not isinstance(times, pd.DatetimeIndex):
        step = times.dtype.type(step)
    elif (months := round(step / _MONTH)) and abs(step - months * _MONTH) < 2 * _DAY:
        is_month_end = times.is_month_end.all()
        offset = pd.offsets.MonthEnd(months) if is_month_end else pd.DateOffset(months=months)
        return offset, _count_steps(times, months * _MONTH)
    elif _DAY <= step <= 3 * _DAY and len(times) >= 10:
        # Rounding to days removes the shifts caused by daylight saving time.
        days = times[-1].tz_localize(None) + (times - times[-1]).round("D")
        if not (weekmask := np.isin(range(7), days.day_of_week)).all():
            dates = days.to_numpy("datetime64[D]")
            indices = pd.Index(np.busday_count(dates[0], dates, weekmask))
            return pd.offsets.CustomBusinessDay(weekmask=weekmask.astype(int).tolist()), indices
    return step, _count_steps(times, step)


def _count_steps(times: pd.Index, step: float | pd.Timedelta) -> pd.Index:
    # Rounding each interval separately keeps timestamp jitter from accumulating.
    return pd.Index((times.to_series().diff() / step).fillna(0).round().cumsum(), dtype=int)


def find_outliers(times: pd.Series) -> pd.Series:
    """Return a mask of the `times` that a long gap separates from the series, as a typo does.

    A long gap is 8 times the fifth longest. The rows on its smaller side are outliers if they are
    at most two, or if sorting would move them from the middle of the file.
    """
    gaps, is_outlier = times.drop_duplicates().sort_values().diff(), times.isna()
    for boundary in times[gaps.index[gaps / 8 > gaps.nlargest(5).min()]]:
        is_beyond = min(times >= boundary, times < boundary, key=pd.Series.sum)
        is_outlier |= is_beyond & (is_beyond.sum() <= 2 or not is_beyond.iloc[[0, -1]].any())
    return is_outlier
