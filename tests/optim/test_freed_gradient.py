import pytest
import torch
from torch import nn

from lightning_memopt.optim.freed_gradient import free_gradients


@pytest.fixture
def layer():
    layer = nn.Linear(3, 2)
    layer(torch.ones(3)).sum().backward()
    free_gradients(layer.parameters(), lambda: LookupError("gone"))
    return layer


@pytest.mark.parametrize(
    "read",
    [
        torch.Tensor.norm,
        torch.clone,
        repr,
        lambda each: each.tolist(),
        lambda each: each.data.detach().cpu().numpy(),
        lambda each: each.double()[0],
        lambda each: torch.nn.utils.get_total_norm([each]),
    ],
)
def test_however_it_is_read_it_raises(layer, read):
    assert layer.weight.grad.shape == layer.weight.shape
    with pytest.raises(LookupError, match="gone"):
        read(layer.weight.grad)


@pytest.mark.parametrize("clearing", [{}, {"set_to_none": False}])
@pytest.mark.parametrize("foreach", [False, True])
def test_the_model_can_be_moved_and_trained_on(layer, clearing, foreach):
    layer.cpu().double()
    torch.optim.SGD(layer.parameters(), foreach=foreach).zero_grad(**clearing)
    layer(torch.ones(3).double()).sum().backward()
    assert layer.weight.grad.tolist() == [[1.0] * 3] * 2


def test_what_is_added_to_it_is_as_unknown(layer):
    layer(torch.ones(3)).sum().backward()
    with pytest.raises(LookupError):
        layer.weight.grad.sum()
