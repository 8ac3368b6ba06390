"""What ran where."""

from dataclasses import dataclass, replace
from itertools import groupby

from lightning_memopt.device.footprint import size


@dataclass(frozen=True)
class LayerReport:
    """Shares count the forward and backward of the latest training call. They are 0 on other engines."""

    name: str
    engine: str
    ort_operator_share: float
    ort_flop_share: float
    recompute: str
    fallback: str | None
    calls: int


@dataclass(frozen=True)
class Report:
    layers: tuple[LayerReport, ...]
    zero_stage: int
    offload: str | None
    compilations: int  # graphs captured in this process
    exports: int  # ONNX graphs that the cache did not have
    cache_hits: int
    chunked_loss: bool = False  # whether a loss of the latest training step was computed in pieces
    chunked_loss_fallback: str | None = None  # why not, or why logits were whole all the same
    memory_budget: int | None = None  # in bytes
    predicted_peak: int | None = None  # of the plan for that budget
    loss_rows: int | None = None  # tokens in a piece of the loss, if the plan lowered them
    zero_backend: str | None = None  # None without ZeRO
    zero_backend_reason: str | None = None
    measured_peak: int | None = None  # of this run, under a budget
    offloaded_activations: int = 0  # the most bytes that a step has moved off the device
    retried_steps: int = 0  # after a failed allocation
    budget_excesses: tuple[str, ...] = ()  # where the budget was passed
    budget_notes: tuple[str, ...] = ()
    offloaded_state: int = 0  # this rank's bytes of weights, gradients and optimizer state, on the PyTorch backend
    gloo_fallback: str | None = None  # why flags and counts cross ranks over NCCL
    mesh: tuple[int, int, int] = (1, 1, 1)  # how many ranks replicate, shard, and split each layer

    def __str__(self) -> str:
        rows = [("layer", "engine", "ops on ORT", "FLOPs on ORT", "recompute", "in PyTorch instead")]
        for _, group in groupby(self.layers, lambda layer: _cells(replace(layer, name=""))):
            first, *rest = group
            name = f"{first.name} .. {rest[-1].name} ({len(rest) + 1})" if rest else first.name
            rows.append(_cells(replace(first, name=name)))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        summary = (
            f"ZeRO stage {self.zero_stage}, offload: {self.offload or 'none'}. Compilations: {self.compilations}. "
            f"ONNX graphs: {self.exports} exported, {self.cache_hits} from the cache."
        )
        loss = "applied" if self.chunked_loss else "not applied"
        if self.chunked_loss and self.loss_rows:
            loss += f" in pieces of {self.loss_rows} tokens"
        if self.chunked_loss_fallback:
            loss += f"{', but' if self.chunked_loss else ';'} {self.chunked_loss_fallback}"
        lines += [f"Chunked loss: {loss}.", summary]
        if self.mesh != (1, 1, 1):
            lines.append("Mesh: {} replicate x {} shard x {} tensor.".format(*self.mesh))
        if self.zero_backend:
            lines.append(f"ZeRO backend: {self.zero_backend} ({self.zero_backend_reason}).")
            lines[-1] += f" State offloaded: {size(self.offloaded_state)}." * bool(self.offloaded_state)
        if self.gloo_fallback:
            lines.append(f"Flags and counts go over NCCL, as {self.gloo_fallback}.")
        if self.memory_budget:
            predicted = size(self.predicted_peak) if self.predicted_peak else "not known"
            line = f"Memory budget: {size(self.memory_budget)}. Predicted peak: {predicted}."
            line += f" Measured: {size(self.measured_peak)}." if self.measured_peak else ""
            line += f" Activations offloaded: {size(count)}." if (count := self.offloaded_activations) else ""
            line += f" Steps run again after a failed allocation: {self.retried_steps}." * bool(self.retried_steps)
            lines += [line, *self.budget_notes, *self.budget_excesses]
        return "\n".join(lines)


def _cells(layer: LayerReport) -> tuple[str, str, str, str, str, str]:
    if not layer.calls:
        return layer.name, "not called, or compiled", "-", "-", layer.recompute, "-"
    shares = f"{layer.ort_operator_share:.0%}", f"{layer.ort_flop_share:.0%}"
    return layer.name, layer.engine, *shares, layer.recompute, layer.fallback or "-"
