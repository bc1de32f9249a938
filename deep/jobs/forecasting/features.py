"""The input features of a forecast. No window depends on a value after its last step."""

import numpy as np
import pandas as pd

from cenn.typing import FloatArray, IntArray

_MAX_SEASONAL_PERIOD = 400
_MAX_Z_SCORE = 6


class Windows:
    """Input windows and targets of a series, scaled using only its first `training_length` steps.

    The target is the difference from the window's last value, divided by the root mean square of
    the window's differences. The network therefore generalises when a trend moves the mean and the
    variance outside their training range.
    """

    def __init__(
        self, values: pd.DataFrame, training_length: int, length: int, horizon: int
    ) -> None:
        self.length, self.horizon = length, horizon
        self.observed = values.iloc[:, 0].to_numpy()
        self.forward_filled = values.iloc[:, 0].ffill().to_numpy()
        first_value = self.forward_filled[0]
        differences = np.diff(self.forward_filled, prepend=first_value)
        training_differences = differences[:training_length]
        self._global_scale = _compute_rms(training_differences) or 1e-12 * (abs(first_value) or 1)
        mean_squares = pd.Series(differences**2).rolling(length, min_periods=1).mean().clip(lower=0)
        self.scales = np.sqrt(0.9 * mean_squares.to_numpy() + 0.1 * self._global_scale**2)
        self._differences = differences
        self.seasonal_period = _estimate_seasonal_period(training_differences)
        self._covariates = np.column_stack(
            [
                _standardize_columns(values.ffill(), training_length),
                _standardize_columns(values.iloc[:, 1:].ffill().diff(), training_length),
                np.isnan(self.observed),
                *_make_calendar_features(values.index, training_length),
            ]
        ).astype(np.float32)

    def make_inputs(self, end_indices: IntArray) -> FloatArray:
        """Return the windows (N, length, features) whose last steps are `end_indices`."""
        steps = np.maximum(end_indices[:, None] + np.arange(1 - self.length, 1), 0)
        scales = self.scales[end_indices, None]
        features = [
            self._differences[steps] / scales,
            # The difference that followed each step one seasonal period earlier.
            self._differences[np.maximum(steps + 1 - self.seasonal_period, 0)] / scales,
            (self.forward_filled[steps] - self.forward_filled[end_indices, None]) / (2 * scales),
            np.broadcast_to(np.log(scales / self._global_scale), steps.shape),
        ]
        return np.concatenate(
            [np.stack(features, -1), self._covariates[steps]], -1, dtype=np.float32
        )

    def get_future_values(self, end_indices: IntArray, stop: int) -> FloatArray:
        """Return `horizon` values after each of `end_indices`, with NaN from index `stop` on.

        Missing values are NaN too.
        """
        steps = end_indices[:, None] + np.arange(1, self.horizon + 1)
        return np.where(steps < stop, self.observed.take(steps, mode="clip"), np.nan)

    def normalize_values(self, values: FloatArray, end_indices: IntArray) -> FloatArray:
        """Convert `values` to scaled differences from the last value of each window."""
        return (values - self.forward_filled[end_indices, None]) / self.scales[end_indices, None]

    def denormalize_values(self, differences: FloatArray, end_indices: IntArray) -> FloatArray:
        """Invert `normalize_values`."""
        return self.forward_filled[end_indices, None] + differences * self.scales[end_indices, None]


def _compute_rms(values: FloatArray) -> float:
    return float(np.sqrt(np.mean(values**2)))


def _estimate_seasonal_period(differences: FloatArray) -> int:
    """Return the lag with the highest autocovariance of `differences`."""
    centred = differences - differences.mean()
    lags = range(2, min(len(differences) // 3, _MAX_SEASONAL_PERIOD) + 1)
    return max(lags, key=lambda lag: centred[lag:] @ centred[:-lag])


def _standardize_columns(values: pd.DataFrame, training_length: int) -> FloatArray:
    """Return z-scores of `values`, clipped to the training range as networks do not extrapolate."""
    training = values.iloc[:training_length]
    clipped = values.clip(training.min(), training.max(), axis=1)
    z_scores = ((clipped - training.mean()) / training.std()).to_numpy(float)
    return np.nan_to_num(z_scores, posinf=0, neginf=0).clip(-_MAX_Z_SCORE, _MAX_Z_SCORE)


def _make_calendar_features(times: pd.Index, training_length: int) -> list[FloatArray]:
    """Encode the daily, weekly and yearly phase, for each period that training covers twice."""
    if not isinstance(times, pd.DatetimeIndex):
        return []
    days = ((times - times[0]) / pd.Timedelta(days=1)).to_numpy()
    step, duration = np.median(np.diff(days[:training_length])), days[training_length - 1]
    periods = [period for period in (1, 7, 365.25) if 2 * step < period <= duration / 2]
    return [basis(2 * np.pi * days / period) for period in periods for basis in (np.sin, np.cos)]
