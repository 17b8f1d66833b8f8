"""The stock layers export to ONNX as its own recurrent operators."""

import pytest
import torch
from support.recurrences import tensors

import refluent as rf

onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")


class Layers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = rf.LSTM(3, 4, bidirectional=True, batch_first=True)
        self.gru = rf.GRU(8, 5, num_layers=2)
        self.rnn = rf.RNN(5, 2)

    def forward(self, xs):
        ys, (_, c) = self.lstm(xs)
        return c, *self.rnn(self.gru(ys.transpose(0, 1))[0])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [True, False])
def test_exported_layers_agree_with_onnx_runtime(dynamo, tmp_path, interpreted):
    model, path = Layers().eval(), tmp_path / "layers.onnx"
    torch.onnx.export(model, (torch.randn(2, 6, 3),), path, input_names=["xs"], dynamo=dynamo)
    xs = torch.randn(2, 6, 3)
    results = onnxruntime.InferenceSession(path).run(None, {"xs": xs.numpy()})
    torch.testing.assert_close(list(map(torch.tensor, results)), tensors(model(xs)))
    operators = {node.op_type for node in pytest.importorskip("onnx").load(path).graph.node}
    assert {"LSTM", "GRU"} <= operators


@pytest.mark.filterwarnings("ignore")
def test_a_bare_layer_exports_for_any_length_and_batch(tmp_path):
    layer, path, xs = rf.GRU(3, 4, schedule="loop"), tmp_path / "gru.onnx", torch.randn(7, 3, 3)
    options = {"input_names": ["xs"], "dynamic_axes": {"xs": {0: "T", 1: "B"}}, "dynamo": False}
    torch.onnx.export(layer, (torch.randn(5, 2, 3),), path, **options)
    results = onnxruntime.InferenceSession(path).run(None, {"xs": xs.numpy()})
    torch.testing.assert_close(list(map(torch.tensor, results)), tensors(layer(xs)))
