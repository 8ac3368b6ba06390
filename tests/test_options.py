import pytest

from lightning_memopt import MemOptError, MemOptStrategy
from tests.support.models import Stack
from tests.support.training import fit


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"engine": "onnx"}, "engine='onnx'.*'ort'"),
        ({"recompute": True}, "recompute=True.*'layer'"),
        ({"zero_stage": 4}, "zero_stage=4"),
        ({"zero_stage": True}, "zero_stage=True"),
        ({"strict": "yes"}, "strict='yes'"),
        ({"offload": "cpu"}, "offload='cpu'.*'optimizer'"),
        ({"offload": "optimizer", "zero_stage": 0}, "offload='optimizer' needs zero_stage=1"),
        ({"offload": "all", "zero_stage": 2}, "offload='all' needs zero_stage=3"),
        ({"offload_path": "swap"}, "offload_path.*set offload="),
        ({"offload_path": "swap", "offload": "optimizer", "zero_stage": 2}, "offload_path.*needs zero_stage=3"),
        ({"sharded_checkpoints": True, "zero_stage": 0}, "sharded_checkpoints=True needs zero_stage=1"),
        ({"layers": [3]}, "layers=.*classes or name globs"),
        ({"layers": []}, "layers="),
        ({"cache_dir": 3}, "cache_dir=3"),
        ({"recompte": "layer"}, "no option `recompte`. Did you mean `recompute`"),
        ({"timeout": 30}, "timeout=30.*timedelta"),
        ({"start_method": "thread"}, "start_method='thread'"),
        ({"static_graph": True, "zero_stage": 1}, "static_graph.*zero_stage=0"),
        ({"tensor_parallel": 0}, "tensor_parallel=0"),
        ({"tensor_parallel": 2, "zero_stage": 2, "zero_backend": "deepspeed"}, "tensor_parallel=2 with zero_stage=2"),
        ({"zero_group_size": 2, "deepspeed_config": {}}, 'DeepSpeed cannot run zero_group_size=2.*"torch"'),
        ({"zero_group_size": 2}, "`zero_group_size` has no effect without ZeRO"),
        ({"zero_group_size": "nodes", "zero_stage": 3}, 'Give a number of ranks, or "node"'),
        ({"zero_group_size": 0, "zero_stage": 3}, "zero_group_size=0 is not valid"),
        ({"tensor_parallel": 2, "ddp_comm_hook": print}, "`ddp_comm_hook`.*tensor_parallel=2"),
        ({"tensor_parallel_plan": ["*.up"]}, "tensor_parallel_plan=.*Give a dict"),
        ({"tensor_parallel_plan": {"*.up": "colwise"}}, "'colwise' for '\\*.up'.*'column'"),
        ({"tensor_parallel_plan": {"*.up": (1, 0)}}, "relative sizes"),
    ],
)
def test_a_wrong_option_is_named_with_its_fix(options, message):
    with pytest.raises(MemOptError, match=message):
        MemOptStrategy(**options)


def test_a_wrong_level_in_the_environment(monkeypatch):
    monkeypatch.setenv("ORTMODULE_MEMORY_OPT_LEVEL", "3")
    with pytest.raises(MemOptError, match="ORTMODULE_MEMORY_OPT_LEVEL='3'"):
        MemOptStrategy()


@pytest.mark.parametrize(
    ("options", "stage"),
    [({}, 0), ({"offload": "optimizer"}, 1), ({"offload": "all"}, 3)],
)
def test_the_stage_is_the_lowest_that_the_options_need(options, stage):
    assert fit(Stack, MemOptStrategy(engine="torch", **options)).report.zero_stage == stage


def test_there_is_no_report_before_a_run():
    with pytest.raises(MemOptError, match="nothing to report"):
        MemOptStrategy().report()
