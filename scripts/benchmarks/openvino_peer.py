"""Our exported networks in OpenVINO."""

from collections.abc import Callable

import openvino

from cenn.kernels.runtime.threads import get_worker_count
from cenn.typing import FloatArray

type Runner = Callable[[], FloatArray]


def get_openvino_precisions() -> dict[str, str]:
    """Return float32, which cenn uses, and also bfloat16 if OpenVINO would default to it."""
    supports_bfloat16 = "BF16" in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    return {"float32": "f32"} | ({"bfloat16": "bf16"} if supports_bfloat16 else {})


def make_openvino_runner(model: bytes, batch: FloatArray, precision: str) -> Runner:
    """Compile `model` for the shape of `batch`: lowest latency, all threads, no copies."""
    core = openvino.Core()
    network = core.read_model(model)
    network.reshape(batch.shape)
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": precision,
        "INFERENCE_NUM_THREADS": get_worker_count(),
        "ENABLE_HYPER_THREADING": True,
    }
    request = core.compile_model(network, "CPU", settings).create_infer_request()
    return lambda: request.infer(batch, share_inputs=True, share_outputs=True)[0]
