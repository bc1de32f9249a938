from . import edges, images, learning, network, regions, scoring
from .edges import detect_edges, trace_edges, write_svg
from .errors import CennError, UsageError
from .hardware import estimate_yield, quantize_template, simulate_fixed_point
from .images import read_image, to_cells, to_image, write_image
from .kernels.runtime.threads import use_workers
from .learning import learn_template
from .network import transform_image
from .regions import segment_image
from .scoring import score_edges, score_regions
from .simulation import Result, energy, simulate, transient
from .simulation.measurements import estimate_lyapunov_exponent, measure_settling_time
from .simulation.plots import plot_bifurcation_diagram, plot_phase_portrait, plot_transient
from .simulation.trajectories import simulate_trajectory
from .templates import load_template, template_names
from .templates.layered import LayeredTemplate
from .templates.template import Chain, Nonlinear, Template

__version__: str
__all__ = [
    "CennError",
    "Chain",
    "LayeredTemplate",
    "Nonlinear",
    "Result",
    "Template",
    "UsageError",
    "detect_edges",
    "edges",
    "energy",
    "estimate_lyapunov_exponent",
    "estimate_yield",
    "images",
    "learn_template",
    "learning",
    "load_template",
    "measure_settling_time",
    "network",
    "plot_bifurcation_diagram",
    "plot_phase_portrait",
    "plot_transient",
    "quantize_template",
    "read_image",
    "regions",
    "score_edges",
    "score_regions",
    "scoring",
    "segment_image",
    "simulate",
    "simulate_fixed_point",
    "simulate_trajectory",
    "template_names",
    "to_cells",
    "to_image",
    "trace_edges",
    "transform_image",
    "transient",
    "use_workers",
    "write_image",
    "write_svg",
]
