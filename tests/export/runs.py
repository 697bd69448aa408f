"""Exports a function, checks the file, and runs it in ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime

import nuvec as nv

onnxruntime.set_default_logger_severity(4)  # a run that fails raises anyway
RunError = (
    onnxruntime.capi.onnxruntime_pybind11_state.InvalidArgument,
    onnxruntime.capi.onnxruntime_pybind11_state.Fail,
    onnxruntime.capi.onnxruntime_pybind11_state.RuntimeException,
)


def as_pairs(x):
    return np.stack([x.real, x.imag], -1) if x.dtype.kind == "c" else x


class Exported:
    """Takes trees of NumPy arrays, and gives a list."""

    def __init__(self, path, f, *examples, dynamic_axes=None):
        nv.export_onnx(path, f, *examples, dynamic_axes=dynamic_axes)
        onnx.checker.check_model(path, full_check=True)
        self.model, options = onnx.load(path), onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(path, options)

    @property
    def op_types(self):
        """Of the main graph."""
        return [node.op_type for node in self.model.graph.node]

    def __call__(self, *args):
        arrays = [as_pairs(np.asarray(x)) for x in nv.tree.leaves(args)]
        return self.session.run(None, {port.name: x for port, x in zip(self.model.graph.input, arrays, strict=True)})
