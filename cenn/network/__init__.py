"""Multi-layer cellular networks, and their composition across scales."""

from cenn.network.image_model import transform_image
from cenn.network.multiscale import Network, Stage
from cenn.network.simulation import simulate_layers
from cenn.network.storage import load_network, save_network

__all__ = ["Network", "Stage", "load_network", "save_network", "simulate_layers", "transform_image"]
