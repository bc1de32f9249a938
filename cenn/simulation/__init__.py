"""Simulating templates, coupled layers and chains."""

from cenn.simulation.analysis import describe_stability, energy
from cenn.simulation.api import simulate, transient
from cenn.simulation.stopping import Result

__all__ = ["Result", "describe_stability", "energy", "simulate", "transient"]
