"""Templates for a chip or an FPGA: few-bit weights, yield under mismatch, and fixed point."""

from cenn.hardware.fixed_point import FixedPointResult, simulate_fixed_point
from cenn.hardware.mismatch import YieldEstimate, estimate_yield
from cenn.hardware.quantization import Quantization, quantize_template

__all__ = [
    "FixedPointResult",
    "Quantization",
    "YieldEstimate",
    "estimate_yield",
    "quantize_template",
    "simulate_fixed_point",
]
