"""What the engine runs in place of PyTorch's own kernels, against those."""

from collections import Counter

import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_memopt.autograd.saved_tensors import SavedBytes
from lightning_memopt.engine import dropout_attention
from lightning_memopt.engine.causal_attention import IN_BANDS
from tests.support.models import Residual, Stack, gpt2, llama, tokens
from tests.support.training import fit, fit_like_plain, on_runtime


def heads(count, length, width=4):
    return torch.randn(2, length, count, width, dtype=torch.float64).transpose(1, 2).requires_grad_()


def padding(length):
    mask = torch.rand(2, 1, length, length) < 0.7
    mask[0, 0, 3] = False  # a query that sees nothing
    return mask


ATTENTION = {
    "plain": lambda: (heads(2, 9), heads(2, 9), heads(2, 9, 6), {}),
    "causal": lambda: (heads(2, 301), heads(2, 301), heads(2, 301), {"is_causal": True, "scale": 0.3}),
    "more queries": lambda: (heads(2, 270), heads(2, 140), heads(2, 140), {"is_causal": True}),
    "more keys": lambda: (heads(2, 140), heads(2, 270), heads(2, 270), {"is_causal": True}),
    "grouped": lambda: (heads(6, 20), heads(2, 20), heads(2, 20), {"enable_gqa": True}),
    "padding": lambda: (heads(2, 150), heads(2, 150), heads(2, 150), {"attn_mask": padding(150)}),
    "bias": lambda: (heads(2, 150), heads(2, 7), heads(2, 7), {"attn_mask": torch.randn(1, 7, dtype=torch.float64)}),
}


@pytest.mark.parametrize("tile", [1 << 20, 1000])
@pytest.mark.parametrize("case", ATTENTION)
def test_attention_with_dropout_has_pytorchs_mask_values_and_gradients(case, tile, monkeypatch):
    monkeypatch.setattr(dropout_attention, "_TILE_ELEMENTS", tile)
    *inputs, settings = ATTENTION[case]()

    def run(attention):
        torch.manual_seed(0)
        output = attention(*inputs, dropout_p=0.3, **settings)
        return output, torch.autograd.grad(output, inputs, torch.randn_like(output))

    torch.testing.assert_close(run(dropout_attention.attention_with_dropout), run(F.scaled_dot_product_attention))


@pytest.mark.parametrize("length", [256, 300])
def test_causal_attention_in_bands_has_the_values_and_layouts_of_one_call(length):
    query, key, value, grad = (heads(count, length).detach().float() for count in (4, 2, 2, 4))

    def run(forward, backward):
        results = forward(query, key, value, 0.0, True, scale=0.4)
        return *results, *backward(grad, query, key, value, *results, 0.0, True, scale=0.4)

    torch.testing.assert_close(run(*IN_BANDS.values()), run(*IN_BANDS), check_stride=True)


@pytest.mark.parametrize("recompute", ["selective", "layer"])
@pytest.mark.parametrize("build", [lambda: gpt2(n_positions=300), llama])
@pytest.mark.engine("ort")
@pytest.mark.exhaustive_but("<lambda>-selective")
def test_long_sequences_train_as_in_pytorch(build, recompute):
    fit_like_plain(build, on_runtime(recompute=recompute, strict=True), tokens([(2, 9), (2, 300), (3, 257)]))


@pytest.mark.parametrize("recompute", ["selective", "layer"])
@pytest.mark.engine("ort")
@pytest.mark.exhaustive_but("layer")
def test_two_attentions_of_one_shape_draw_two_masks(recompute):
    class Twice(Residual):
        def forward(self, x):
            heads = x[:, None]
            for _ in range(2):
                heads = F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.5)
            return super().forward(F.dropout(x) + F.dropout(x) + heads[:, 0])

    fit_like_plain(lambda: Stack([Twice(), Twice()]), on_runtime(recompute=recompute), tokens()[:2])


def test_a_gpt2_block_keeps_no_score_matrix_and_one_tensor_for_gelu():
    saved = {}

    class Measured(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = gpt2(n_positions=256, n_head=4)

        def forward(self, input_ids, labels):
            with (counter := SavedBytes(self.parameters())):
                hidden = self.net.transformer(input_ids).last_hidden_state
            saved["hidden states a block"] = counter.total / hidden.nbytes / 2
            return hidden.square().mean()

    fit(Measured, on_runtime(recompute="selective"), tokens([(2, 256)]))
    assert saved["hidden states a block"] < 18  # the scores alone would be 64, and each GELU intermediate 4


@pytest.mark.engine("ort")
def test_a_replay_leaves_out_the_last_linear_layer(tmp_path, monkeypatch):

    counts, run = Counter(), onnxruntime.InferenceSession.run

    def watched(session, *args):
        counts.update(node.op_type for node in onnx.load_from_string(session._model_bytes).graph.node)
        return run(session, *args)

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", watched)
    blocks = len(fit(Stack, on_runtime(recompute="layer"), tokens()[:1]).report.layers)
    assert counts["Gemm"] + counts["FusedGemm"] == blocks * (2 + 1 + 4) + 2 + 4  # and the trial


@pytest.mark.engine("ort")
def test_a_replay_is_right_when_the_user_turns_early_stopping_off():
    with torch.utils.checkpoint.set_checkpoint_early_stop(False):
        fit_like_plain(Stack, on_runtime(recompute="layer"))


def test_a_small_block_leaves_the_number_of_threads_as_it_was():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        fit(Stack, on_runtime(recompute="off"), tokens()[:1])
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(before)
