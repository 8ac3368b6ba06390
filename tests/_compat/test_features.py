"""A dependency that is absent, and a release that lacks a private API."""

import ast
import operator
import pkgutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch.trainer.connectors.signal_connector import _SignalConnector

from lightning_memopt import MemOptError, MemOptStrategy
from lightning_memopt._compat import Feature, lightning, private
from lightning_memopt._compat import torch as torch_compat
from lightning_memopt._compat.scoped import attributes
from tests.support.models import Stack
from tests.support.training import fit, fit_like_plain, make_trainer, zero
from tests.trainer.test_strategy import run_script


def features_of(module):
    return [value for value in vars(module).values() if isinstance(value, Feature)]


def remove(monkeypatch, path):
    module, _, attribute = path.partition(":")
    *owners, name = attribute.split(".")
    owner = pkgutil.resolve_name(module)
    monkeypatch.delattr(operator.attrgetter(".".join(owners))(owner) if owners else owner, name)


def test_the_installed_releases_have_every_feature():
    assert [feature.obstacle() for feature in features_of(torch_compat)] == [None] * 11
    trainer = make_trainer("auto")
    assert [lightning.obstacle_to(feature, trainer) for feature in features_of(lightning)] == [None] * 8


def test_each_private_name_of_pytorch_belongs_to_a_feature_or_is_looked_up_with_care():
    """Otherwise its loss would be a bare AttributeError in the middle of a step."""
    tree = ast.parse(Path(torch_compat.__file__).read_text())
    used = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    used = {name for name in used if name.startswith("_") and not name.endswith("__")}
    needs = (path for feature in features_of(torch_compat) for path in feature.needs)
    declared = {part for path in needs for part in path.replace(":", ".").split(".")}
    of_instances = {"_boxed_call", "_buffers", "_forward_cls", "_input_metadata", "_sequence_nr"}
    of_instances |= {"_local_tensor", "_sharded_param_data", "_spec", "_iterator", "_untyped_storage"}
    of_instances |= {"_host_emptyCache"}  # only where PyTorch lacks the public name
    assert used - declared == of_instances


def test_a_patch_on_a_name_that_is_gone_is_an_error():
    with pytest.raises(MemOptError, match=r"needs `torch\._gone`, which torch 2\.\d+.* does not have"):
        attributes(torch, _gone=1)
    with pytest.raises(MemOptError, match=r"`SimpleNamespace\.hook`"):
        attributes(SimpleNamespace(), hook=1)


def test_a_class_that_is_gone_can_be_a_base_and_says_so_when_used():
    class Mode(private("torch.utils._gone:Mode")):
        pass

    with pytest.raises(MemOptError, match=r"torch\.utils\._gone\.Mode"):
        Mode()


@pytest.mark.cpu
def test_without_an_api_of_the_engine_auto_falls_back_and_ort_raises(monkeypatch):
    remove(monkeypatch, "torch.fx.graph:_BoxedCodeGen")
    run = fit_like_plain(Stack, MemOptStrategy(recompute="layer"))
    assert all(layer.engine == "torch" and "_BoxedCodeGen" in layer.fallback for layer in run.report.layers)
    for options in ({"engine": "ort"}, {"strict": True}):
        with pytest.raises(MemOptError, match=r'engine="ort" needs `torch\.fx\.graph\._BoxedCodeGen`'):
            fit(Stack, MemOptStrategy(**options))


def test_without_an_api_of_the_loss_it_is_not_chunked(monkeypatch):
    remove(monkeypatch, "torch:_C._DisableTorchDispatch")
    run = fit_like_plain(Stack, zero(0))
    assert "`chunked_loss` needs `torch._C._DisableTorchDispatch`" in run.report.chunked_loss_fallback
    assert len(run.notices) == 1


@pytest.mark.parametrize(
    ("path", "options", "feature"),
    [
        ("torch:_C._autograd._top_saved_tensors_default_hooks", {"recompute": "layer"}, "`recompute`"),
        ("torch:_C._storage_Use_Count", {"memory_budget": "20GiB"}, "`memory_budget`"),
        ("deepspeed.comm.torch:build_shm_op", {"zero_stage": 1, "zero_backend": "deepspeed"}, "zero_stage=1"),
    ],
)
def test_a_chosen_feature_raises_by_name_and_the_rest_works(monkeypatch, path, options, feature):
    remove(monkeypatch, path)
    with pytest.raises(MemOptError, match=f"{feature} needs `{path.replace(':', '.')}`"):
        fit(Stack, MemOptStrategy(engine="torch", **options))
    fit_like_plain(Stack, MemOptStrategy(engine="torch"))


def test_without_lightnings_signal_handler_training_goes_on(monkeypatch):
    monkeypatch.delattr(_SignalConnector, "_slurm_sigusr_handler_fn")
    [notice] = fit_like_plain(Stack, zero(0)).notices
    assert "Saving on a signal needs" in notice and "_slurm_sigusr_handler_fn" in notice


@pytest.mark.slow
@pytest.mark.exhaustive
def test_each_optional_dependency_is_needed_only_by_its_feature():
    result = run_script(
        """
        import sys
        OPTIONAL = ["deepspeed", "h5py", "hydra", "omegaconf", "onnx", "onnxruntime", "platformdirs"]
        sys.modules.update(dict.fromkeys(OPTIONAL))
        from pathlib import Path
        import pytest
        from lightning_memopt import AggregateCheckpoint, MemOptError, MemOptStrategy, MemoryReport
        from lightning_memopt.cli.main import main
        from tests.support.models import Stack
        from tests.support.training import fit, fit_like_plain

        fit_like_plain(Stack, MemOptStrategy(memory_budget="20GiB"))
        fit_like_plain(Stack, MemOptStrategy(zero_stage=2))
        callbacks = [AggregateCheckpoint(".", "saved"), MemoryReport("page.html")]
        fit(Stack, MemOptStrategy(recompute="layer"), callbacks=callbacks, enable_checkpointing=True)
        fit(Stack, MemOptStrategy(), ckpt_path="saved.ckpt", max_epochs=2)
        for options in ({"zero_stage": 2, "zero_backend": "deepspeed"}, {"engine": "ort"}):
            with pytest.raises(MemOptError) as caught:
                fit(Stack, MemOptStrategy(**options))
            print(caught.value)
        Path("ort.h5").write_bytes(b"\\x89HDF\\r\\n\\x1a\\n")
        commands = (["inspect", "saved.ckpt"], ["inspect", "ort.h5"], ["train"], ["plan"])
        assert [main(command) for command in commands] == [0, 2, 2, 2]
        """
    )
    assert result.returncode == 0, result.stderr
    assert "DeepSpeed is not installed (`pip install deepspeed`). Set zero_backend" in result.stdout
    assert 'engine="ort" needs onnx: `pip install onnx`.\n' in result.stdout
    assert [line for line in result.stderr.splitlines() if line.startswith("memopt: ")] == [
        "memopt: Reading ORTTrainer's HDF5 files needs h5py: `pip install h5py`.",
        "memopt: `memopt train` needs hydra-core: `pip install hydra-core`.",
        "memopt: `memopt plan` needs omegaconf: `pip install omegaconf`.",
    ]
