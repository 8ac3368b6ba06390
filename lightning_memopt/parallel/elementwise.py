"""ZeRO and tensor parallelism hand an optimizer slices. It learns the same only if it treats every element alike."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn, optim

from lightning_memopt._compat.torch import detach_optimizer_hooks
from lightning_memopt._notices import listed
from lightning_memopt.errors import ConfigurationError
from lightning_memopt.parallel.layout import full_shape

_KNOWN = (
    optim.ASGD,
    optim.Adadelta,
    optim.Adagrad,
    optim.Adam,
    optim.AdamW,
    optim.Adamax,
    optim.NAdam,
    optim.RAdam,
    optim.RMSprop,
    optim.Rprop,
    optim.SGD,
)
_SHAPES = ((160, 144), (144,))  # some optimizers factor only matrices of at least 128 x 128
_STEPS = 8
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def with_groups(optimizer: optim.Optimizer, groups: list[dict[str, Any]]) -> optim.Optimizer:
    """The same optimizer over other groups, without its state, its hooks or a scheduler's wrapper of `step`."""
    twin = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer), param_groups=groups, state=defaultdict(dict))
    vars(twin).pop("step", None)
    detach_optimizer_hooks(twin)
    if hasattr(twin, "__del__"):  # DeepSpeedCPUAdam's would free the native object that both use
        vars(optimizer).setdefault("_twins", []).append(twin)
    return twin


def trainable(group: Mapping[str, Any]) -> list[nn.Parameter]:
    return [weight for weight in group["params"] if weight.requires_grad and full_shape(weight).numel()]


def check_optimizer(optimizer: optim.Optimizer, model: nn.Module, stepped_on: torch.device) -> torch.dtype:
    """Raises unless ZeRO can step it. Returns the dtype of the weights that it trains."""
    weights = [weight for group in optimizer.param_groups for weight in trainable(group)]
    if not weights:
        raise ConfigurationError("ZeRO needs an optimizer with a trainable weight. Set zero_stage=0.")
    if not set(weights) <= set(model.parameters()):
        raise ConfigurationError(
            "Under ZeRO the optimizer may only train parameters of the LightningModule. Register the others on it, "
            "or set zero_stage=0."
        )
    dtypes = {weight.dtype for weight in weights}
    if len(dtypes) > 1 or weights[0].dtype not in _DTYPES:
        raise ConfigurationError(
            f"ZeRO trains weights that are all float32, all bfloat16 or all float16, not {sorted(map(str, dtypes))}. "
            "Cast them, choose another `precision`, or set zero_stage=0."
        )
    if sparse := [name for name, module in model.named_modules() if getattr(module, "sparse", None) is True]:
        raise ConfigurationError(f"ZeRO cannot reduce the sparse gradients of {listed(sparse)}. Set sparse=False.")
    require_elementwise(optimizer, stepped_on, "ZeRO", "zero_stage=0")
    return weights[0].dtype


def require_elementwise(optimizer: optim.Optimizer, device: torch.device, technique: str, instead: str) -> None:
    """Tries an unknown optimizer on the device where it will step, with shaped weights against flat slices."""
    if type(optimizer) in _KNOWN:
        return
    name = type(optimizer).__name__
    advice = f"Use an element-wise optimizer such as AdamW or SGD, or set {instead}."
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            agrees = all(_agrees(optimizer, group, device) for group in optimizer.param_groups if group["params"])
    except Exception as error:
        raise ConfigurationError(
            f"{technique} needs an optimizer that steps on flat slices of the weights and without a closure, and "
            f"{name} cannot be stepped like that ({type(error).__name__}: {error}). {advice}"
        ) from error
    if not agrees:
        raise ConfigurationError(
            f"{name} is not element-wise: it learns something else from the slices that {technique} gives it. {advice}"
        )


def _agrees(optimizer: optim.Optimizer, group: dict[str, Any], device: torch.device) -> bool:
    generator = torch.Generator().manual_seed(0)
    sizes = [torch.Size(shape).numel() for shape in _SHAPES]
    start, *gradients = torch.randn(1 + _STEPS, sum(sizes), generator=generator, dtype=torch.float32).to(device)
    settings = {**group, "lr": 0.1} if group.get("lr") is not None else group  # a warm-up starts at 0

    def update(lengths: Sequence[int], shapes: Sequence[Any], *, together: bool) -> Tensor:
        weights = [part.view(shape).clone().requires_grad_() for part, shape in zip(start.split(lengths), shapes)]  # noqa: B905
        twin = with_groups(optimizer, [])
        for gradient in gradients:
            for weight, part in zip(weights, gradient.split(lengths), strict=True):
                weight.grad = part.view_as(weight).clone()
            for members in [weights] if together else [[weight] for weight in weights]:
                twin.param_groups = [{**settings, "params": members}]
                twin.step()
        return torch.cat([weight.detach().flatten() for weight in weights]) - start

    shaped = update(sizes, _SHAPES, together=True)
    sliced = update([1000, sum(sizes) - 1000], [-1, -1], together=False)
    return bool((shaped - sliced).norm() < 1e-4 * shaped.norm())
