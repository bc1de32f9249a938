"""LSTM forecasts of one column of a table."""

from deep.jobs.forecasting.model import Forecast, forecast, plot_forecast
from deep.jobs.forecasting.series import Series, read_series

__all__ = ["Forecast", "Series", "forecast", "plot_forecast", "read_series"]
