"""Learning templates and edge detectors with the recurrent perceptron rule."""

from cenn.learning.api import learn_template
from cenn.learning.edges import learn_edge_model
from cenn.learning.fit import Fit
from cenn.learning.plot import plot_fits

__all__ = ["Fit", "learn_edge_model", "learn_template", "plot_fits"]
