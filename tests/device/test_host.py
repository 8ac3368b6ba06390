"""The host's memory."""

from pathlib import Path

import pytest

from lightning_memopt.device.host import cgroup_limits, cgroup_usage
from tests.trainer.test_strategy import run_script


@pytest.mark.parametrize(
    ("membership", "folder", "name"),
    [
        ("0::/job/step", "job", "memory.max"),
        ("0::/job/step", "job", "memory.high"),
        ("5:cpu:/\n4:memory:/job/step", "memory/job", "memory.limit_in_bytes"),
    ],
)
def test_the_limit_of_a_group_above_this_process_counts(tmp_path, membership, folder, name):
    (tmp_path / folder / "step").mkdir(parents=True)
    (tmp_path / folder / name).write_text("1000\n")
    (tmp_path / folder / "step" / name).write_text("max\n")
    (tmp_path / "cgroup").write_text(membership)
    assert list(cgroup_limits(tmp_path, tmp_path / "cgroup")) == [(tmp_path / folder, 1000)]


@pytest.mark.parametrize(
    "counts", ["anon 700\nfile 5000\nshmem 30\n", "rss 1\nshmem 0\ntotal_cache 5000\ntotal_rss 700\ntotal_shmem 30\n"]
)
def test_a_groups_usage_leaves_out_the_cache_of_files(tmp_path, counts):
    assert cgroup_usage(tmp_path) is None
    (tmp_path / "memory.stat").write_text(counts)
    assert cgroup_usage(tmp_path) == 730


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("asked", [False, True])
def test_huge_pages_are_noticed(asked):
    if not (setting := Path("/sys/kernel/mm/transparent_hugepage/enabled")).exists():
        pytest.skip("this kernel has no huge pages")
    code = "from lightning_memopt.device import heap; print(heap.gives_huge_pages())"
    result = run_script(code, THP_MEM_ALLOC_ENABLE=str(int(asked)))  # PyTorch's own switch
    expected = "[always]" in setting.read_text() or (asked and "[madvise]" in setting.read_text())
    assert (result.returncode, result.stdout.split()) == (0, [str(expected)]), result.stderr
