import pytest
import torch

from tests.support.device import DEVICE


@pytest.fixture
def _new_tensors_on_the_device():
    torch.set_default_device(None if DEVICE == "cpu" else DEVICE)
    yield
    torch.set_default_device(None)
