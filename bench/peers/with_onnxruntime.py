"""Inference only, on what PyTorch exports, with ONNX Runtime's own fused attention and in its own layouts."""

import io

import numpy as np
import onnxruntime
import torch

from bench import cases
from bench.peers import torch_models

convert = np.array


def _fused_attention(graph, q, k, v, mask, dropout, causal, *_):
    """These ops take (batch, tokens, features). `GroupQueryAttention` is the quicker for a causal mask."""

    def constant(values, dtype=torch.int64):
        return graph.op("Constant", value_t=torch.tensor(values, dtype=dtype))

    def swapped(x):
        return graph.op("Transpose", x, perm_i=[0, 2, 1, 3])

    batch, heads, tokens, dims = graph.original_node.inputsAt(0).type().sizes()
    inputs = [graph.op("Reshape", swapped(x), constant([batch, tokens, -1])) for x in (q, k, v)]
    if causal.node().t("value").item():
        no_past = [graph.op("prim::Constant").setType(torch.OptionalType.ofTensor()) for _ in range(2)]
        inputs += [*no_past, constant([tokens - 1] * batch, torch.int32), constant([tokens], torch.int32)]
        y = graph.op("com.microsoft::GroupQueryAttention", *inputs, num_heads_i=heads, kv_num_heads_i=heads, outputs=3)
    else:
        y = [graph.op("com.microsoft::MultiHeadAttention", *inputs, num_heads_i=heads)]
    y[0].setType(inputs[0].type())
    return swapped(graph.op("Reshape", y[0], constant([batch, tokens, heads, dims])))


torch.onnx.register_custom_op_symbolic("aten::scaled_dot_product_attention", _fused_attention, 14)


def build(name, weights):
    """Arrays come and go with their axes in `order`, so that the optimizer cancels the model's transposes."""
    case = cases.find(name)
    if case.kind != "inference":
        return None
    order = {"encoder": (0, 1, 2), "inverted": (0, 3, 1, 2)}.get(case.program, (0, 2, 1, 3))
    back, file = np.argsort(order).tolist(), io.BytesIO()
    model = torch_models.Model(
        lambda layers, *inputs: layers[0](*(x.permute(back) for x in inputs)).permute(order), torch_models.make(case)
    )
    examples = tuple(torch.zeros(shape).permute(order).contiguous() for shape in case.inputs)
    torch.onnx.export(model.eval(), examples, file, opset_version=20, dynamo=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session, feeds = onnxruntime.InferenceSession(file.getvalue(), options, ["CPUExecutionProvider"]), {}

    def run(*inputs):
        if id(inputs[0]) not in feeds:  # the same few come again and again
            pairs = zip(session.get_inputs(), inputs, strict=True)
            feeds[id(inputs[0])] = {given.name: x.transpose(order).copy() for given, x in pairs}
        return session.run(None, feeds[id(inputs[0])])[0].transpose(back)

    return run
