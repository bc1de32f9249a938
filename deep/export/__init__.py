"""ONNX export of edge models, image models and `deep` networks."""

from deep.export.models import save_onnx, to_onnx

__all__ = ["save_onnx", "to_onnx"]
