"""A builder of ONNX graphs, with the operations on (N, C, H, W) images that the exporters share."""

from collections.abc import Sequence
from itertools import starmap
from typing import TYPE_CHECKING, Literal

import numpy as np
from numpy.typing import ArrayLike

from cenn import __version__
from cenn.errors import CennError
from cenn.files.provenance import compute_digest
from cenn.kernels.layers.borders import Border, Pair
from cenn.kernels.layers.convolution import Filter
from cenn.typing import Array

if TYPE_CHECKING:
    import onnx

# Evaluated lazily, so that annotations resolve without importing the optional dependency.
type OnnxModel = onnx.ModelProto
type Dimensions = Sequence[int | str | None]  # A name or None is a dynamic size.

OPSET, IR_VERSION = 17, 8  # The versions of 2022, so that older runtimes can load the file.
MAX_BYTES = 2 * 10**9  # The size limit of a protocol buffer.


class Graph:
    """Operations in execution order on the tensor `input_name`, of shape `input_shape`.

    A string input names a tensor, and any other is a constant. Operations on constants are
    evaluated at once. A fixed input size therefore leaves no arithmetic on shapes in the model,
    which OpenCV 4 cannot load.
    """

    def __init__(self, input_name: str, input_shape: Dimensions) -> None:
        self._input_name, self._input_shape = input_name, input_shape
        self._nodes: list[onnx.NodeProto] = []
        self._constants: dict[str, Array] = {}

    def __call__(self, operator: str, *inputs: ArrayLike, **attributes: object) -> str:
        """Add an `operator` node and return its output's name. Constants are int64 or float32."""
        from onnx import helper
        from onnx.reference import ReferenceEvaluator

        names = [value if isinstance(value, str) else self._add_constant(value) for value in inputs]
        output_name = f"{operator}_{len(self._nodes)}"
        node = helper.make_node(operator, names, [output_name], output_name)
        node.attribute.extend(starmap(helper.make_attribute, attributes.items()))
        if self._constants.keys() >= set(names):
            evaluator = ReferenceEvaluator(node, opsets={"": OPSET})
            (result,) = evaluator.run(None, self._constants)
            return self._add_constant(result)
        self._nodes.append(node)
        return output_name

    def build_model(self, output: str, output_shape: Dimensions | None, name: str) -> OnnxModel:
        """Return the model that computes the tensor `output`, exposed as `name`."""
        from onnx import TensorProto, helper, numpy_helper

        used_names = {input_name for node in self._nodes for input_name in node.input}
        constants = {key: array for key, array in self._constants.items() if key in used_names}
        if (byte_count := sum(array.nbytes for array in constants.values())) > MAX_BYTES:
            raise CennError(
                f"The weights of an ONNX file must take at most {MAX_BYTES:,} bytes, "
                f"but this model has {byte_count:,}."
            )
        graph = helper.make_graph(
            [*self._nodes, helper.make_node("Identity", [output], [name], name)],
            "cenn",
            [helper.make_tensor_value_info(self._input_name, TensorProto.FLOAT, self._input_shape)],
            [helper.make_tensor_value_info(name, TensorProto.FLOAT, output_shape)],
            [numpy_helper.from_array(array, key) for key, array in constants.items()],
        )
        return helper.make_model(
            graph,
            ir_version=IR_VERSION,
            opset_imports=[helper.make_opsetid("", OPSET)],
            producer_name="cenn",
            producer_version=__version__,
        )

    def infer_shape(self, x: str) -> list[int]:
        """Return the shape of the tensor `x`, with 0 for each dynamic size."""
        from onnx.shape_inference import infer_shapes

        (output,) = infer_shapes(self.build_model(x, None, "probe")).graph.output
        return [size.dim_value for size in output.type.tensor_type.shape.dim]

    def convolve(self, x: str, filter: Filter, bias: ArrayLike | None = None) -> str:
        """Correlate `x` with `filter` and add `bias`, as `convolution.convolve` does."""
        padding = filter.padding
        if filter.border != "zeros":
            x, padding = self.pad(x, padding, filter.border), (0, 0)
        return self(
            "Conv",
            x,
            filter.weight.transpose(3, 2, 0, 1),
            *([] if bias is None else [bias]),
            kernel_shape=filter.size,
            strides=filter.stride,
            dilations=filter.dilation,
            pads=padding * 2,
        )

    def pad(self, x: str, padding: Pair, border: Border | Literal["mirror"]) -> str:
        """Pad both sides of `x` with its own pixels. "mirror" repeats the outermost pixel."""
        if border == "edge":
            return self("Pad", x, [0, 0, *padding] * 2, mode="edge") if any(padding) else x
        # ONNX's Pad has no symmetric mode, and cannot pad by more than the image's size.
        for axis, width in enumerate(padding, 2):
            if width:
                length = self("Gather", self.get_size(x), axis - 2)
                period = self("Mul", length, 2) if border == "mirror" else length
                indices = self("Range", -width, self("Add", length, width), 1)
                indices = self("Mod", self("Add", indices, self("Mul", period, width)), period)
                if border == "mirror":
                    indices = self("Min", indices, self("Sub", self("Sub", period, 1), indices))
                x = self("Gather", x, indices, axis=axis)
        return x

    def upsample(self, x: str, factors: Pair, nearest: bool = False) -> str:
        """Upsample `x` by `factors` with half-pixel centres, bilinearly unless `nearest`."""
        attributes = {"mode": "linear", "coordinate_transformation_mode": "half_pixel"}
        if nearest:
            attributes = {"nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"}
            attributes["mode"] = "nearest"
        return self("Resize", x, "", np.array([1, 1, *factors], float), **attributes)

    def get_size(self, x: str) -> str:
        """Return a tensor of the height and width of `x`."""
        if all(isinstance(size, int) for size in self._input_shape[1:]):
            return self._add_constant(self.infer_shape(x)[2:])
        return self("Slice", self("Shape", x), [2], [4])

    def crop(self, x: str, size: str) -> str:
        """Crop `x` to `size`, from its top left corner."""
        return self("Slice", x, [0, 0], size, [2, 3])

    def _add_constant(self, value: ArrayLike) -> str:
        """Return the name of `value`. Equal constants, like unrolled weights, are stored once."""
        array = np.asarray(value)
        array = array.astype(np.int64 if array.dtype.kind == "i" else np.float32)
        name = f"constant_{compute_digest(array)}"
        self._constants[name] = array
        return name
