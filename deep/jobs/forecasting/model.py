"""Training and testing of an LSTM on a series, and its forecast and plot."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

import deep
from cenn.errors import CennError, validate_integer
from cenn.files.plots import open_figure
from cenn.typing import Axes, FloatArray, IntArray, StrPath
from deep.jobs.forecasting.features import Windows
from deep.jobs.forecasting.series import Series

MIN_VALUES = 20
MAX_WINDOW = 1000
MAX_HORIZON = 1000

# The training windows are subsampled if their count or their total size exceeds these limits.
_MAX_WINDOW_COUNT, _MAX_ELEMENT_COUNT = 50_000, 50_000_000
_TEST_BATCH_SIZE = 1024
_HIDDEN_SIZE = 32
_TRAINING_STEPS = 600


@dataclass
class Forecast:
    """A forecast, with root mean square errors on the test set: the last 20% of the series.

    Attributes:
        future: The forecast of the steps after the last row.
        test: The one-step-ahead forecast of each test value.
        errors: The RMSE at each lead time, or NaN if the test set is too short for it.
        persistence_rmse: The one-step-ahead RMSE of repeating the last value.
        seasonal_period: The number of steps in a season.
        seasonal_value_rmse: The one-step-ahead RMSE of repeating the value one season earlier.
        seasonal_change_rmse: That of repeating the change one season earlier.
    """

    future: pd.Series
    test: pd.Series
    errors: FloatArray
    persistence_rmse: float
    seasonal_period: int
    seasonal_value_rmse: float
    seasonal_change_rmse: float

    @property
    def seasonal_rmse(self) -> float:
        """The one-step-ahead RMSE of the better seasonal naive forecast."""
        return min(self.seasonal_value_rmse, self.seasonal_change_rmse)

    @property
    def rmse(self) -> float:
        """The one-step-ahead RMSE."""
        return float(self.errors[0])


def forecast(
    series: Series,
    horizon: int = 1,
    *,
    window: int | None = None,
    seed: int = 0,
    on_progress: Callable[[float], object] = lambda fraction: None,
) -> Forecast:
    """Score an LSTM on the last 20% of `series`, then train it on all rows and forecast.

    Args:
        series: The result of `read_series`.
        horizon: The number of steps to forecast.
        window: The number of past steps that the network reads. The default is at most 24.
        seed: The seed for the initial weights and the batches.
        on_progress: Called with each further fraction of the training that is complete.

    Returns:
        The forecast, with the test errors of the network and of the naive baselines.

    Raises:
        CennError: The series is too short, or `horizon` or `window` is too long for it.
    """
    values, target = series.values, series.values.iloc[:, 0]
    length, training_length = len(values), len(values) * 4 // 5
    window = min(24, max(training_length // 4, 2)) if window is None else window
    _validate_lengths(target, training_length, window, horizon)
    seed = validate_integer("seed", seed, 0)

    windows = Windows(values, training_length, window, horizon)
    nets, best_epochs = _train_ensemble(windows, training_length, seed, on_progress)
    one_step_predictions, errors = _score_ensemble(nets, windows, training_length)
    all_windows = Windows(values, length, window, horizon)
    nets, _ = _train_ensemble(all_windows, length, seed, on_progress, best_epochs)
    future_values = _predict_values(nets, all_windows, np.array([length - 1]))[0]

    def score_baseline(predictions: pd.Series) -> float:
        return float(np.sqrt(((predictions - target).iloc[training_length:] ** 2).mean()))

    known, period = target.ffill(), windows.seasonal_period
    return Forecast(
        future=pd.Series(future_values, series.get_future_times(horizon), name=target.name),
        test=pd.Series(one_step_predictions, values.index[training_length:], name=target.name),
        errors=errors,
        persistence_rmse=score_baseline(known.shift()),
        seasonal_period=period,
        seasonal_value_rmse=score_baseline(known.shift(period)),
        seasonal_change_rmse=score_baseline(known.shift() + known.diff().shift(period)),
    )


def plot_forecast(series: Series, result: Forecast, path: StrPath | None = None) -> list[Axes]:
    """Plot a full series, above a detail of its last steps and the forecast.

    Args:
        series: The observed values.
        result: The result of `forecast` for `series`.
        path: A .png, .svg, .pdf or .jpg file to write. By default, the figure is left to pyplot.

    Returns:
        The axes of the overview and of the detail.

    Raises:
        UsageError: If `path` has another suffix.
    """
    observed, future = series.values.iloc[:, 0], result.future
    detail_length = max(60, 3 * len(future))
    with open_figure(path, 9, 6) as figure:
        overview, detail = figure.subplots(2)
        overview.plot(observed, color="0.3", linewidth=0.7)
        overview.axvspan(result.test.index[0], result.test.index[-1], alpha=0.15, label="Test part")
        overview.set_title(
            f"One-step RMSE {result.rmse:.4g}; "
            f"repeating the last value {result.persistence_rmse:.4g}; "
            f"seasonal naive {result.seasonal_rmse:.4g}"
        )
        detail.plot(observed.iloc[-detail_length:], color="0.3", label="Observed")
        detail.plot(result.test.iloc[-detail_length:], label="Forecast one step before")
        detail.plot(future, ".-", color="C1", label="Forecast")
        error_band = future - result.errors, future + result.errors
        detail.fill_between(future.index, *error_band, color="C1", alpha=0.25, label="± test RMSE")
        for axes in (overview, detail):
            axes.set_ylabel(str(observed.name))
            axes.legend(loc="upper left")
    return [overview, detail]


def _validate_lengths(target: pd.Series, training_length: int, window: int, horizon: int) -> None:
    value_count, training_count = target.count(), target.iloc[:training_length].count()
    if value_count < MIN_VALUES or training_count < MIN_VALUES // 2:
        raise CennError(
            f"The column {target.name!r} must have at least {MIN_VALUES} values, with "
            f"{MIN_VALUES // 2} in the first 80% of the series, but has {value_count}, "
            f"with {training_count} there."
        )
    for name, value, limit in [("horizon", horizon, MAX_HORIZON), ("window", window, MAX_WINDOW)]:
        description = f"For a series of {len(target)} steps, {name}"
        validate_integer(description, value, maximum=min(limit, training_length // 2))


def _predict_values(
    nets: list[deep.Sequential], windows: Windows, end_indices: IntArray
) -> FloatArray:
    inputs = windows.make_inputs(end_indices)
    mean_output = np.mean([net.predict(inputs) for net in nets], axis=0)
    return windows.denormalize_values(mean_output, end_indices)


def _score_ensemble(
    nets: list[deep.Sequential], windows: Windows, training_length: int
) -> tuple[FloatArray, FloatArray]:
    """Return the one-step predictions after `training_length`, and the RMSE at each lead time."""
    length = len(windows.observed)
    end_indices = np.arange(training_length - 1, length - 1)
    one_step_predictions = []
    squared_error_sums, counts = np.zeros(windows.horizon), np.zeros(windows.horizon)
    for batch in np.split(end_indices, range(_TEST_BATCH_SIZE, len(end_indices), _TEST_BATCH_SIZE)):
        predictions = _predict_values(nets, windows, batch)
        errors = predictions - windows.get_future_values(batch, length)
        one_step_predictions.append(predictions[:, 0])
        squared_error_sums += np.nansum(errors**2, axis=0)
        counts += np.isfinite(errors).sum(axis=0)
    rmse = np.sqrt(squared_error_sums / np.where(counts, counts, np.nan))
    return np.concatenate(one_step_predictions), rmse


def _train_ensemble(
    windows: Windows,
    training_length: int,
    seed: int,
    on_progress: Callable[[float], object],
    epoch_counts: list[int] | None = None,
) -> tuple[list[deep.Sequential], list[int]]:
    """Train networks on the first `training_length` steps, and return them with their epoch counts.

    With `epoch_counts`, one network is trained for each count, on all windows. Otherwise the last
    1/8 of the windows select each network's best epoch.
    """
    feature_count = windows.make_inputs(np.array([0])).shape[2]
    end_indices = np.flatnonzero(np.isfinite(windows.observed[1:training_length]))
    elements_per_window = windows.length * feature_count + 2 * windows.horizon
    max_count = min(_MAX_ELEMENT_COUNT // elements_per_window, _MAX_WINDOW_COUNT)
    if len(end_indices) > max_count:
        rng = np.random.default_rng(seed)
        end_indices = np.sort(rng.choice(end_indices, max_count, replace=False))
    x = windows.make_inputs(end_indices)
    targets, weights = _make_targets(windows, end_indices, training_length)
    split_index = len(x) if epoch_counts else len(x) * 7 // 8
    validation = x[split_index:], (targets[split_index:], weights[split_index:])
    batch_size = int(np.clip(split_index // 64, 16, 128))
    max_epochs = int(np.clip(_TRAINING_STEPS * batch_size // split_index, 8, 100))
    # On a short series the result varies with the seed, and an ensemble of three is inexpensive.
    epoch_limits = epoch_counts or [max_epochs] * (3 if split_index < 10_000 else 1)

    nets, best_epochs, net_count = [], [], len(epoch_limits)
    for index, epochs in enumerate(epoch_limits):
        net = deep.Sequential(
            deep.LSTM(feature_count, _HIDDEN_SIZE), deep.Dense(_HIDDEN_SIZE, windows.horizon)
        )
        history = net.fit(
            x[:split_index],
            (targets[:split_index], weights[:split_index]),
            loss=_compute_weighted_mse,
            optimizer=deep.Adam(5e-3, weight_decay=0.05),
            schedule=deep.cosine_decay(warmup=0.05),
            epochs=epochs,
            batch_size=batch_size,
            clip_norm=1.0,
            validation=None if epoch_counts else validation,
            patience=None if epoch_counts else epochs,
            seed=seed * net_count + index,
            # A forecast trains two ensembles, so each is half of the progress.
            on_batch=lambda step, step_count, loss: on_progress(0.5 / (step_count * net_count)),
        )
        nets.append(net)
        best_epochs.append(history.best_epoch + 1)
    return nets, best_epochs


def _make_targets(
    windows: Windows, end_indices: IntArray, training_length: int
) -> tuple[FloatArray, FloatArray]:
    """Return normalised targets, and weights that convert their errors to the series' units."""
    future_values = windows.get_future_values(end_indices, training_length)
    targets = windows.normalize_values(future_values, end_indices)
    weights = np.isfinite(targets) * windows.scales[end_indices, None] ** 2
    # The first step has about the same weight as all later steps combined.
    weights[:, 1:] /= windows.horizon
    return np.nan_to_num(targets).astype(np.float32), (weights / weights.mean()).astype(np.float32)


def _compute_weighted_mse(
    prediction: FloatArray, weighted_target: tuple[FloatArray, FloatArray]
) -> tuple[float, FloatArray]:
    target, weights = weighted_target
    error = prediction - target
    return float(np.mean(weights * error**2)), 2 * weights * error / error.size
