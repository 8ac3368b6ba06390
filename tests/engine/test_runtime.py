"""The cache of lowered graphs, the binding of memory, and a runtime that is missing."""

import sys
from functools import partial
from unittest import mock

import onnx
import onnxruntime
import pytest
import torch

from lightning_memopt import MemOptError, MemOptStrategy
from lightning_memopt.device.accelerator import Accelerator
from lightning_memopt.engine import execution, runtime
from lightning_memopt.engine.cache import GraphCache
from lightning_memopt.engine.runtime import Runtime
from lightning_memopt.errors import Notices
from tests.engine.test_rules import CASES, LAYOUTS, on_runtime
from tests.support.models import Stack, tokens
from tests.support.training import assert_same_training, fit, fit_like_plain


def train(cache_dir):
    return fit(Stack, MemOptStrategy(recompute="off", strict=True, cache_dir=cache_dir), tokens()[:2])


def entries(cache_dir):
    return sorted((cache_dir / "graphs").iterdir())


@pytest.mark.engine("ort")
def test_a_second_run_exports_nothing_and_bad_entries_are_rebuilt(tmp_path, monkeypatch):
    first = train(tmp_path)
    count = first.report.exports
    assert count == len(entries(tmp_path)) >= 3

    second = train(tmp_path)
    assert (second.report.exports, second.report.cache_hits) == (0, count)

    truncated, flipped, swapped, *_ = entries(tmp_path)
    swapped.write_bytes(flipped.read_bytes())
    flipped.write_bytes(flipped.read_bytes().replace(b"Gemm", b"Gemn") + b"\0")
    truncated.write_bytes(truncated.read_bytes()[:-20])
    repaired = train(tmp_path)
    assert repaired.report.exports == 3
    assert_same_training(repaired, first)

    monkeypatch.setattr(onnxruntime, "__version__", "0.0.1")
    assert train(tmp_path).report.exports == count


@pytest.mark.engine("ort")
@pytest.mark.exhaustive
def test_ranks_fill_one_cache_together(ranks, tmp_path):
    ranks.run(2, lambda: train(tmp_path).report)
    assert all(path.suffix == ".graph" for path in entries(tmp_path))
    assert [report.exports for report in ranks.run(2, lambda: train(tmp_path).report)] == [0, 0]


@pytest.mark.engine("ort")
def test_a_cache_that_cannot_be_written_is_only_a_warning(tmp_path):
    (tmp_path / "file").touch()
    [notice] = train(tmp_path / "file").notices
    assert "cache_dir" in notice


@pytest.mark.engine("ort")
def test_weights_are_bound_where_they_lie(tmp_path, monkeypatch):
    addresses, run = set(), onnxruntime.InferenceSession.run

    def watched(session, outputs, inputs, *rest):
        addresses.update(array.ctypes.data for array in inputs.values())
        return run(session, outputs, inputs, *rest)

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", watched)
    weights = list(train(tmp_path).model.net.blocks.parameters())
    assert {weight.data_ptr() for weight in weights} <= addresses
    assert all(weight.untyped_storage().resizable() for weight in weights)
    for path in entries(tmp_path):
        graph = onnx.load_from_string(path.read_bytes()[32:]).graph
        assert all(onnx.numpy_helper.to_array(constant).size <= 4 for constant in graph.initializer)
        fixed = {value.name for value in graph.input if all(dim.dim_value for dim in value.type.tensor_type.shape.dim)}
        assert not [node for node in graph.node if node.op_type == "Transpose" and node.input[0] in fixed]


@pytest.fixture
def with_binding(monkeypatch):
    """The runner that a GPU gets, on the CPU."""
    monkeypatch.setattr(execution, "HostRunner", execution.BindingRunner)


@pytest.mark.parametrize("case", ["sizes as numbers", "reductions", "batched products", "casts", "edge views"])
def test_io_binding_matches_pytorch(case, with_binding, tmp_path):
    on_cpu = Runtime(torch.device("cpu"), GraphCache(tmp_path, Notices()))
    makers = LAYOUTS["permuted"], LAYOUTS["sliced"]
    lowered = on_runtime(CASES[case], on_cpu, *(make(5) for make in makers))
    for rows in (5, 7, 0):
        inputs = [make(rows) for make in makers]
        results = lowered(*inputs)
        torch.testing.assert_close(results, CASES[case](*inputs), equal_nan=True)
        assert all(result.untyped_storage().resizable() for result in results)  # so it is PyTorch's, not the arena


@pytest.mark.engine("ort")
def test_io_binding_trains_like_plain_lightning(with_binding):
    fit_like_plain(Stack, MemOptStrategy(recompute="layer", strict=True), tokens([(4, 8), (3, 5)]))


def test_without_the_runtime_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(MemOptError, match=r"lightning-memopt\[cpu\]"):
        fit(Stack, MemOptStrategy(engine="ort"), accelerator="cpu")
    run = fit_like_plain(Stack, MemOptStrategy(recompute="off"), accelerator="cpu")
    assert {layer.engine for layer in run.report.layers} == {"torch"}
    assert "onnxruntime is not installed" in run.report.layers[0].fallback and len(run.notices) == 1


@pytest.mark.skipif("CUDAExecutionProvider" in onnxruntime.get_available_providers(), reason="has the CUDA provider")
def test_without_the_cuda_provider_the_extra_is_named(tmp_path):
    with pytest.raises(MemOptError, match=r"CUDAExecutionProvider.*lightning-memopt\[cuda\]"):
        Runtime(torch.device("cuda"), GraphCache(tmp_path, Notices()))


def test_a_provider_that_does_not_start_is_named(monkeypatch, tmp_path):
    """As `onnxruntime-gpu` does when it was built for another CUDA, this lists a provider that then falls away."""
    monkeypatch.setitem(runtime._PROVIDERS, "cpu", "NoSuchProvider")
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["NoSuchProvider"])
    with pytest.raises(MemOptError, match="NoSuchProvider is installed but did not start"):
        Runtime(torch.device("cpu"), GraphCache(tmp_path, Notices()))


@pytest.mark.engine("ort")
def test_sessions_follow_the_trainers_determinism():
    try:
        with mock.patch.object(onnxruntime, "InferenceSession", wraps=onnxruntime.InferenceSession) as opened:
            fit(Stack, MemOptStrategy(strict=True), tokens()[:1], deterministic=True)
    finally:
        torch.use_deterministic_algorithms(False)
    assert opened.call_args.args[1].use_deterministic_compute


@pytest.mark.parametrize(("kinds", "expected"), [((True, False), False), ((False, True), True), ((True, True), False)])
def test_by_default_only_a_graph_of_convolutions_may_use_tf32(kinds, expected, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    monkeypatch.setattr(Accelerator, "stream_handle", lambda _: 0)
    stand_in = Runtime(torch.device("cpu"), GraphCache(tmp_path, Notices()))
    stand_in.device, stand_in._products["graph"] = torch.device("cuda"), kinds
    assert stand_in._conditions("graph").uses_tf32 == expected


@pytest.mark.cuda
@pytest.mark.parametrize(("products", "convolutions"), [("ieee", "tf32"), ("tf32", "ieee")])
@pytest.mark.engine("ort")
def test_tf32_is_used_where_pytorch_would_use_it(products, convolutions, request, tmp_path):
    for setting, value in ((torch.backends.cuda.matmul, products), (torch.backends.cudnn.conv, convolutions)):
        request.addfinalizer(partial(setattr, setting, "fp32_precision", setting.fp32_precision))
        setting.fp32_precision = value
    gpu = Runtime(torch.device("cuda", 0), GraphCache(tmp_path, Notices()))
    for function, shapes, precision in (
        (torch.mm, [(512, 512)] * 2, products),
        (torch.conv2d, [(8, 64, 32, 32), (64, 64, 3, 3)], convolutions),
    ):
        inputs = [torch.randn(shape, device="cuda") for shape in shapes]
        [result] = on_runtime(lambda a, b, function=function: [function(a, b)], gpu, *inputs)(*inputs)
        exact = function(*(tensor.double() for tensor in inputs))
        assert ((result - exact).norm() > 3e-5 * exact.norm()) == (precision == "tf32")
