"""At stage 0 the strategy is Lightning's default one."""

import os
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from lightning.pytorch.plugins import Precision
from torch import nn

from lightning_memopt import MemOptStrategy
from tests.support.device import DEVICE
from tests.support.models import Residual, Stack, Task, attending, tokens
from tests.support.training import (
    assert_like_one_process,
    assert_same_training,
    fit,
    fit_like_plain,
    on_runtime,
    outcome,
    plain,
    planned,
    zero,
)


def run_script(source, **environment):
    script = Path("script.py")
    script.write_text(textwrap.dedent(source))
    path = os.pathsep.join([str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"PYTHONPATH": path} | environment
    return subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True, timeout=300)


def test_registered_by_name():
    assert isinstance(fit_like_plain(Stack, "memopt").trainer.strategy, MemOptStrategy)


@pytest.mark.parametrize(
    ("options", "device", "engine"),
    [({}, "cpu", "ort"), ({}, "cuda", "torch"), ({"strict": True}, "cuda", "ort"), ({"engine": "ort"}, "cuda", "ort")],
)
def test_the_engine_for_each_device(options, device, engine):
    assert MemOptStrategy(**options)._options.usable_on(device).engine == engine


class Adversaries(Task):
    def __init__(self):
        super().__init__(nn.ModuleList([Stack(), Stack()]))
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for net, optimizer in zip(self.net, self.optimizers(), strict=True):
            with optimizer.toggle_model():
                loss = net(**batch) * (1 + 0.1 * sum(other(**batch) for other in self.net))
                optimizer.zero_grad()
                self.manual_backward(loss)
                self.clip_gradients(optimizer, 0.5)
                optimizer.step()
            self.losses.append(loss.item())

    def configure_optimizers(self):
        return [torch.optim.SGD(net.parameters(), lr=0.1) for net in self.net]


@pytest.mark.engine("ort")
@pytest.mark.exhaustive
def test_several_optimizers_with_manual_optimization(ranks):
    def check():
        strategy = MemOptStrategy(recompute="layer", strict=True, find_unused_parameters=True)
        fit_like_plain(Adversaries, strategy, oracle=plain(find_unused_parameters=True))

    ranks.run(2, check)


def test_an_optimizer_with_a_closure(ranks):
    def build():
        return Task(Stack(), lambda model: torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=2))

    ranks.run(2, lambda: fit_like_plain(build, on_runtime(recompute="layer"), tokens()[:2], tolerance=1e-4) and None)


@pytest.mark.engine("ort")
def test_a_model_that_the_user_compiled():
    def build():
        net = Stack()
        net.compile(backend="eager")
        return net

    assert {layer.engine for layer in fit_like_plain(build, MemOptStrategy(strict=True)).report.layers} == {"ort"}


@pytest.mark.parametrize("recompute", ["off", "selective", "layer"])
def test_without_an_engine_the_users_compile_reaches_the_blocks(recompute):
    calls = []

    def backend(graph, inputs):
        has_tanh = bool(graph.graph.find_nodes(op="call_function", target=torch.tanh))
        return lambda *arguments: calls.append(has_tanh) or graph(*arguments)

    def compiled():
        net = dropping()
        net.compile(backend=backend, fullgraph=recompute == "off")
        return net

    def dropping():
        return Stack([Residual(0.3), Residual(0.3)])

    torch.compiler.reset()
    run = fit(compiled, MemOptStrategy(engine="torch", recompute=recompute))
    assert_same_training(run, fit(dropping, plain()))
    assert sum(calls) == 4 * {"off": 1, "selective": 0, "layer": 2 * 2}[recompute]  # steps; blocks run twice
    assert bool(run.report.layers[0].fallback) == (recompute == "selective")


@pytest.mark.parametrize("recompute", ["off", "layer"])
@pytest.mark.parametrize("strategy", [partial(zero, 3), planned], ids=["stage 3", "tensor parallel"])
@pytest.mark.exhaustive
def test_the_users_compile_with_sharded_blocks(ranks, strategy, recompute):
    def compiled():
        net = attending()
        net.compile(backend="aot_eager")
        return net

    def check():
        torch.compiler.reset()
        return outcome(fit(compiled, strategy(recompute=recompute)))

    assert_like_one_process(ranks.run(2, check), fit(attending, "auto"))


def test_a_replay_is_within_the_precision_plugins_context():
    class Doubling(Precision):
        factor = 1

        @contextmanager
        def forward_context(self):
            with mock.patch.object(Doubling, "factor", 2), torch.autocast(DEVICE, torch.bfloat16):
                yield

    class Scaled(Residual):
        def forward(self, x):
            return super().forward(x * Doubling.factor)

    class WithoutAutocast(Stack):
        def body(self, x):
            with torch.autocast(DEVICE, enabled=False):
                return super().body(x)

    strategy = MemOptStrategy(engine="torch", recompute="layer")
    fit_like_plain(lambda: WithoutAutocast([Scaled()]), strategy, tokens()[:1], plugins=[Doubling()])


@pytest.mark.engine("ort")
def test_the_model_summary_with_an_example_input_compiles_nothing():
    class WithExample(Task):
        def forward(self, **batch):
            return self.net(**batch)

    def build():
        model = WithExample(Stack())
        model.example_input_array = tokens()[0]
        return model

    assert fit(build, MemOptStrategy(strict=True), enable_model_summary=True).report.compilations == 1


@pytest.mark.slow
@pytest.mark.cpu
def test_trains_in_a_notebook_without_a_compiler_and_imports_lightly(tmp_path):
    result = run_script(
        """
        import os, shutil, sys
        del os.environ["ORT_DISABLE_TELEMETRY"]
        sys.ps1 = ">>> "  # how Lightning recognizes a notebook
        from lightning_memopt import MemOptStrategy
        assert not {"deepspeed", "onnxruntime"} & set(sys.modules)
        assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
        assert not any(map(shutil.which, ["c++", "g++", "gcc", "cc", "ninja"]))

        import pytest
        from lightning_memopt import MemOptError
        from tests.support.models import Stack
        from tests.support.training import fit, fit_like_plain
        fit_like_plain(Stack, MemOptStrategy(recompute="layer", offload="all", strict=True))
        fit_like_plain(Stack, MemOptStrategy(offload="all", offload_path="swap"))
        with pytest.raises(MemOptError) as caught:
            fit(Stack, MemOptStrategy(offload="all", offload_path="swap", zero_backend="deepspeed"))
        print(caught.value)
        """,
        PATH=str(tmp_path),
        TORCH_EXTENSIONS_DIR=str(tmp_path / "extensions"),
    )
    assert result.returncode == 0, result.stderr
    assert "libaio-dev g++" in result.stdout and 'zero_backend="torch"' in result.stdout


@pytest.mark.slow
@pytest.mark.exhaustive
def test_spawned_processes_hand_back_a_whole_model():
    result = run_script(
        """
        from tests.support.models import Stack
        from tests.support.training import assert_same_weights, fit, zero

        if __name__ == "__main__":
            spawned = fit(Stack, zero(3, start_method="spawn"), devices=2)  # both ranks get the whole batch
            assert_same_weights(spawned.model, fit(Stack, "auto").model)
        """
    )
    assert result.returncode == 0, result.stderr
