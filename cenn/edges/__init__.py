"""Edge detection with cellular networks."""

from cenn.edges.detection import detect_edges, trace_edges
from cenn.edges.model import EdgeModel
from cenn.edges.registry import load_model, model_names
from cenn.edges.svg import write_svg

__all__ = ["EdgeModel", "detect_edges", "load_model", "model_names", "trace_edges", "write_svg"]
