"""Our saved-tensor hooks count each storage once, and keep autograd's own check."""

import pytest
import torch
from torch import nn

from lightning_memopt.autograd.graph import weights_reached_by
from lightning_memopt.autograd.saved_tensors import SavedBytes, bytes_kept_for


def test_a_storage_counts_once_and_a_weight_not_at_all():
    layer, x = nn.Linear(8, 8), torch.randn(5, 8, requires_grad=True)
    with (saved := SavedBytes(layer.parameters())):
        hidden = layer(x).relu()
        (hidden * hidden[:1]).sum()
    assert saved.total == x.nbytes + hidden.nbytes
    assert bytes_kept_for(layer(x).relu().square().sum()) == saved.total


def test_a_write_to_a_saved_tensor_is_still_an_error():
    with SavedBytes([]):
        result = torch.randn(4, requires_grad=True).exp()
    result.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_the_weights_reached_are_those_that_get_a_gradient():
    layers = nn.ModuleList(nn.Linear(2, 2) for _ in range(3))
    loss = layers[2](layers[0](torch.ones(2)).detach()).sum()
    reached = weights_reached_by(loss)
    loss.backward()
    assert reached == {weight for weight in layers.parameters() if weight.grad is not None} != set()
