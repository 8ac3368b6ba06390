import pytest
import torch
from torch import nn

from lightning_memopt.budget.undo import Writes
from lightning_memopt.device.paging import WINDOW
from lightning_memopt.device.state_files import copy_on_file, is_on_file


@pytest.mark.cpu
@pytest.mark.parametrize("index", [0, -1])
def test_a_write_to_a_streamed_weight_is_found_in_any_of_its_windows(index, tmp_path):
    written, other = (nn.Parameter(copy_on_file(tmp_path, torch.ones(WINDOW // 4 + 1))) for _ in range(2))
    writes = Writes()
    writes.begin_step([written, other], None)
    written.data[index] = 2
    writes.look()
    assert is_on_file(written) and [each is written for each in writes.changed()] == [True]
