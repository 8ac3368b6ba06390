import pytest

from tests.trainer.test_strategy import run_script


@pytest.mark.slow
def test_torch_lightning_and_later_models_are_left_as_they_were():
    result = run_script(
        """
        import os, sys
        import lightning as L, torch, torch._dynamo, torch._functorch.config, transformers
        from torch import nn
        from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled

        # What PyTorch and transformers change on first use is not ours.
        torch.compile(nn.Linear(1, 1), backend="aot_eager")(torch.ones(1))
        transformers.GPT2Model(transformers.GPT2Config(n_layer=1, n_embd=12))
        torch.optim.SGD(nn.Linear(1, 1).parameters())

        def state():
            owners = [torch, torch.nn.functional, torch.nn.init, torch.distributed, torch.cuda, torch.autograd]
            owners += [torch.Tensor, nn.Module, nn.Linear, nn.Parameter, torch.optim.Optimizer]
            owners += [L.Trainer, L.LightningModule, L.Callback, L.pytorch.plugins.Precision]
            owners += [transformers.PreTrainedModel]
            found = {
                (owner.__name__, name): getattr(value, "__func__", value)
                for owner in owners
                for name, value in vars(owner).items()
                if callable(value) or isinstance(value, classmethod)
            }
            for config in (torch._dynamo.config, torch._functorch.config):
                found |= {(config.__name__, name): repr(value) for name, value in config.get_config_copy().items()}
            return found | {
                "environment": {name: value for name, value in os.environ.items() if "RANK" in name or "DS_" in name},
                "process group": torch.distributed.is_initialized(),
                "excepthook": sys.excepthook,
                "threads": torch.get_num_threads(),
                "default dtype": torch.get_default_dtype(),
                "fast path": torch.backends.mha.get_fastpath_enabled(),
                "module hooks": len(nn.modules.module._global_parameter_registration_hooks),
                "hugging face": is_deepspeed_zero3_enabled(),
            }

        before = state()
        from lightning_memopt import MemOptStrategy
        from tests.parallel.zero.test_features import Deferred
        from tests.support.models import Stack, gpt2
        from tests.support.training import on_runtime, assert_same_training, fit

        earlier = fit(gpt2, "auto")
        fit(Stack, on_runtime(recompute="layer", zero_stage=2))
        fit(lambda: Deferred(gpt2), MemOptStrategy(engine="torch", offload="all"))
        after = state()
        changed = [key for key in before | after if before.get(key) != after.get(key)]
        assert not changed, changed
        assert_same_training(fit(gpt2, "auto"), earlier, tolerance=0)
        """
    )
    assert result.returncode == 0, result.stderr[-3000:]
