import pytest
import torch

from lightning_memopt import MemOptError, MemOptStrategy
from lightning_memopt.device import HOST
from lightning_memopt.device.budget import Budget

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("6GiB", 6 * 2**30),
        ("6GB", 6 * 10**9),
        (" 6 gb ", 6 * 10**9),
        ("1.5 gib", 3 * 2**29),
        ("800MiB", 800 * 2**20),
        (".5TB", 5 * 10**11),
        ("4096", 4096),
        (2**30, 2**30),
        (6e9, 6 * 10**9),
    ],
)
def test_sizes_as_people_write_them(written, expected):
    assert Budget.parse(written).bytes_on(CPU, 4) == expected


def test_a_share_of_the_host_is_divided_among_its_processes():
    assert Budget.parse("80 %").bytes_on(CPU, 2) == pytest.approx(0.4 * HOST.capacity(), abs=2)


@pytest.mark.parametrize(
    "written", ["", "6", 6, 0.8, "6G", "6,5GB", "-1GiB", "0%", "120%", True, float("inf"), ["6GB"]]
)
def test_what_is_not_a_size_is_refused(written):
    with pytest.raises(MemOptError, match='Give a size such as "6GiB"'):
        MemOptStrategy(memory_budget=written)
