"""The host's memory."""

import pytest

from lightning_memopt.device.host import cgroup_limits


@pytest.mark.parametrize(
    ("membership", "folder", "name"),
    [("0::/job/step", "job", "memory.max"), ("5:cpu:/\n4:memory:/job/step", "memory/job", "memory.limit_in_bytes")],
)
def test_the_limit_of_a_group_above_this_process_counts(tmp_path, membership, folder, name):
    (tmp_path / folder / "step").mkdir(parents=True)
    (tmp_path / folder / name).write_text("1000\n")
    (tmp_path / folder / "step" / name).write_text("max\n")
    (tmp_path / "cgroup").write_text(membership)
    assert list(cgroup_limits(tmp_path, tmp_path / "cgroup")) == [1000]
