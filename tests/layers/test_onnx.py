"""ONNX as an independent reference: its runtime, its own node cases, and export."""

import importlib
import random
from unittest import mock

import pytest
import torch
from support.convolutions import padding_pairs, random_options, randomized, spans
from torch.testing import assert_close

import refluent as rf

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")


def run(model, **inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    feed = {name: tensor.detach().numpy() for name, tensor in inputs.items()}
    return torch.from_numpy(session.run(None, feed)[0])


def run_node(operator, x, w, b, **attributes):
    helper = onnx.helper
    *inputs, y = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in "xwby"
    )
    node = helper.make_node(operator, ["x", "w", "b"], ["y"], **attributes)
    graph = helper.make_graph([node], operator, inputs, [y])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return run(model, x=x, w=w, b=b)


def mirrored(weight):
    return weight.flip(list(range(2, weight.ndim)))


@pytest.mark.parametrize("layer_type", [rf.Conv, rf.CrossCor, rf.ConvTranspose])
def test_random_geometries_agree_with_onnx_runtime(layer_type):
    rng = random.Random(2)
    for _ in range(50):
        options = random_options(rng)
        before, after = zip(*padding_pairs(options, layer_type is not rf.CrossCor), strict=True)
        attributes = {
            "pads": before + after,
            "strides": options["stride"],
            "dilations": options["dilation"],
            "group": options["groups"],
        }
        if layer_type is rf.ConvTranspose:
            extra = [stride - 1 for stride in options["stride"]]
            if options["padding"] != "same":
                extra = options["output_padding"] = [rng.randint(0, most) for most in extra]
            attributes["output_padding"] = extra
        layer = randomized(layer_type(**options))
        x = torch.randn(
            2, layer.in_channels, *(span + rng.randint(6, 7) for span in spans(options))
        )
        weight = layer.weight if layer_type is rf.CrossCor else mirrored(layer.kernel)
        operator = "ConvTranspose" if layer_type is rf.ConvTranspose else "Conv"
        expected = run_node(operator, x, weight, layer.bias, **attributes)
        assert_close(layer(x), expected, rtol=1e-4, atol=1e-4, msg=str(layer))


def node_cases(operator):
    """Each of ONNX's cases for an operator, as (name, attributes, named inputs, outputs)."""
    cases = importlib.import_module("onnx.backend.test.case.node")
    importlib.import_module(f"{cases.__name__}.{operator.lower()}")
    # Left alone, it would spend many seconds on the cases of every other operator.
    with mock.patch.object(cases, "import_recursive"):
        collected = cases.collect_testcases(None)
    for case in collected:
        node = case.model.graph.node[0]
        if node.op_type == operator:
            attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
            values = [iter(map(torch.tensor, arrays)) for arrays in case.data_sets[0]]
            inputs = [next(values[0]) if name else None for name in node.input]
            outputs = [next(values[1]) if name else None for name in node.output]
            yield case.name, attributes, inputs, outputs


def explicit_padding(attributes, totals):
    """ONNX's padding as pairs. `totals` are what its automatic forms would pad on each axis."""
    rank = len(totals)
    automatic = attributes.get("auto_pad", b"NOTSET")
    if automatic == b"SAME_UPPER":
        return [(total // 2, total - total // 2) for total in totals]
    if automatic == b"SAME_LOWER":
        return [(total - total // 2, total // 2) for total in totals]
    pads = attributes.get("pads", [0] * 2 * rank)
    return list(zip(pads[:rank], pads[rank:], strict=True))


def geometry_of(attributes, w):
    ones = [1] * (w.ndim - 2)
    return {
        "kernel_size": w.shape[2:],
        "stride": attributes.get("strides", ones),
        "dilation": attributes.get("dilations", ones),
        "groups": attributes.get("group", 1),
    }


def test_onnxs_conv_cases():
    cases = list(node_cases("Conv"))
    assert len(cases) >= 6
    for name, attributes, (x, w), (y,) in cases:
        options = geometry_of(attributes, w)
        axes = zip(x.shape[2:], options["stride"], spans(options), strict=True)
        totals = [max(0, (n - 1) // stride * stride + span - n) for n, stride, span in axes]
        options["padding"] = explicit_padding(attributes, totals)
        for layer_type, weight in [(rf.CrossCor, w), (rf.Conv, mirrored(w))]:
            layer = layer_type(x.shape[1], y.shape[1], **options, init=lambda _, w=weight: w)
            assert_close(layer(x), y, msg=name)


def test_onnxs_conv_transpose_cases():
    cases = list(node_cases("ConvTranspose"))
    assert len(cases) >= 9
    for name, attributes, (x, w), (y,) in cases:
        options = geometry_of(attributes, w)
        axes = list(zip(x.shape[2:], options["stride"], spans(options), strict=True))
        options["padding"] = explicit_padding(attributes, [span - s for _, s, span in axes])
        options["output_padding"] = attributes.get("output_padding", 0)
        if "output_shape" in attributes:
            wanted = zip(attributes["output_shape"], axes, strict=True)
            options["output_padding"] = [m - (n - 1) * s - span for m, (n, s, span) in wanted]
        layer = rf.ConvTranspose(x.shape[1], y.shape[1], **options, init=lambda _, w=w: mirrored(w))
        assert_close(layer(x), y, msg=name)


@pytest.mark.parametrize(
    ("operator", "gate_order"), [("RNN", [0]), ("GRU", [1, 0, 2]), ("LSTM", [0, 2, 3, 1])]
)
def test_onnxs_recurrent_cases(operator, gate_order):
    """The stock layers have no peepholes, and their GRU resets after its product, not before.

    Where all recurrent weights are equal, the place of the reset makes no difference.
    """
    passed = 0
    for name, attributes, inputs, (ys, h, *_) in node_cases(operator):
        x, w, r, b, _, h0, c0, peepholes = [*inputs, *[None] * 8][:8]
        if peepholes is not None or (operator == "GRU" and len(r.unique()) > 2):
            continue
        assert h0 is None and c0 is None
        direction, batch_first = attributes.get("direction"), attributes.get("layout") == 1
        layer = getattr(rf, operator)(
            w.shape[2],
            r.shape[2],
            bias=b is not None,
            batch_first=batch_first,
            bidirectional=direction == b"bidirectional",
        )
        arrays = [w, r] if b is None else [w, r, *b.chunk(2, 1)]
        gates = [array[d].chunk(len(gate_order)) for d in range(len(w)) for array in arrays]
        weights = [torch.cat([each[gate] for gate in gate_order]) for each in gates]
        layer.load_state_dict(dict(zip(layer.state_dict(), weights, strict=True)))
        time = [int(batch_first)] if direction == b"reverse" else []
        outputs, state = layer(x.flip(time))
        state = state[0] if operator == "LSTM" else state
        assert_close(state.transpose(0, 1) if batch_first else state, h, msg=name)
        if ys is not None:
            expected = (ys if batch_first else ys.transpose(1, 2)).flatten(2)
            assert_close(outputs.flip(time), expected, msg=name)
        passed += 1
    assert passed >= 3


def test_onnxs_gru_with_random_weights_as_a_cell():
    cases = {name: case for name, _, *case in node_cases("GRU")}
    (xs, w, r, b), (_, expected) = cases["test_gru_seq_length"]
    from_state, bias = r[0].chunk(3), sum(b[0].chunk(2))

    def cell(x, h):
        update, reset, new = (x @ w[0].T + bias).chunk(3, 1)
        update = torch.sigmoid(update + h @ from_state[0].T)
        reset = torch.sigmoid(reset + h @ from_state[1].T)
        return (1 - update) * torch.tanh(new + (reset * h) @ from_state[2].T) + update * h

    _, state = rf.Recurrence(cell)(xs, torch.zeros_like(expected[0]))
    assert_close(state, expected[0])


def test_convolutions_export():
    pytest.importorskip("onnxscript")
    model = rf.Chain(
        rf.Conv(2, 4, (2, 3), torch.tanh, stride=2, padding="same"),
        rf.BatchNorm(4),
        rf.MaxPool((2, 2), stride=1, padding="same"),
        rf.CrossCor(4, 4, (2, 2), padding=((1, 0), 1), groups=2),
        rf.ConvTranspose(4, 2, (4, 3), stride=2, padding="same"),
    )
    model = randomized(model).eval()
    free = torch.export.Dim.DYNAMIC
    exported = torch.onnx.export(
        model,
        (torch.randn(2, 2, 8, 8),),
        input_names=["x"],
        dynamic_shapes={"x": {0: free, 2: free, 3: free}},
        verbose=False,
    )
    x = torch.randn(3, 2, 11, 14)
    assert_close(run(exported.model_proto, x=x), model(x), rtol=1e-4, atol=1e-4)
