"""Renders the findings as one HTML page, with no script and nothing to fetch."""

import re
from collections.abc import Iterable, Sequence
from html import escape
from importlib.resources import files

from lightning_memopt.callbacks.report.chart import KINDS, chart, duration
from lightning_memopt.callbacks.report.findings import BlockRow, Findings
from lightning_memopt.callbacks.report.timeline import highest_of
from lightning_memopt.callbacks.report.tracker import HIGHER
from lightning_memopt.device.footprint import size

_ENGINES = {"ort": "ONNX Runtime", "torch": "PyTorch", "inductor": "Inductor"}
_CODE = re.compile(r'`[^`]+`|MemOptStrategy\([^)]*\)|\w+="[^"]*"')
_UNKNOWN = '<span class="muted">\N{EN DASH}</span>'


def render(findings: Findings) -> str:
    sections = [_failure, _figures, _advice, _over_a_step, _by_kind, _by_block, _by_rank, _method]
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Memory report: {escape(findings.model)}</title>
<style>{files(__package__).joinpath("page.css").read_text()}</style>
</head>
<body>
<header>
<p class="muted">Memory report</p>
<h1>{escape(findings.model)}</h1>
<ul class="chips">{"".join(f"<li>{escape(setting)}</li>" for setting in findings.settings)}</ul>
</header>
<main>{"".join(section(findings) for section in sections)}</main>
</body>
</html>
"""


def _failure(findings: Findings) -> str:
    if not (failure := findings.failure):
        return ""
    return (
        f'<section class="callout failure"><h2>Out of memory in {escape(failure.place)}</h2>'
        f"<p>It held {size(failure.held.total)}: {failure.held}.</p><pre>{escape(failure.message)}</pre></section>"
    )


def _figures(findings: Findings) -> str:
    predicted, speed = findings.forecast, findings.speed
    budget = predicted.budget if predicted else None
    room = f"the {size(budget)} budget" if budget else size(findings.capacity)
    figures = [("Peak", size(findings.peak), f"{findings.peak / (budget or findings.capacity):.0%} of {room}")]
    if predicted:
        total = predicted.peak.total
        against = "for a whole step" if findings.failure else f"{_difference(total, findings.peak)} against the peak"
        figures.append(("Predicted", size(total), against))
    if speed.step_seconds:
        figures.append(("Step time", duration(speed.step_seconds), f"in a run of {_count(findings.steps, 'step')}"))
    if speed.tokens_per_second:
        samples = f"{_rate(speed.samples_per_second)} samples/s"
        figures.append(("Tokens a second", _rate(speed.tokens_per_second), samples))
    elif speed.samples_per_second:
        figures.append(("Samples a second", _rate(speed.samples_per_second), f"{_rate(speed.samples)} in a step"))
    cells = (f"<div><dt>{name}</dt><dd><b>{value}</b>{remark}</dd></div>" for name, value, remark in figures)
    return f'<dl class="figures">{"".join(cells)}</dl>'


def _advice(findings: Findings) -> str:
    why_not = findings.why_no_forecast
    reason = f'<p class="muted">There is no prediction. {_prose(why_not)}</p>' if why_not else ""
    return f'<section class="callout"><h2>Worth trying next</h2><p>{_prose(findings.advice)}</p>{reason}</section>'


def _over_a_step(findings: Findings) -> str:
    if not findings.points:
        return ""
    highest, levels = highest_of(findings.points), {}
    if findings.forecast:
        levels = {"budget": findings.forecast.budget or 0, "predicted": findings.forecast.peak.total}
    # A line far above would flatten the chart.
    levels = {name: count for name, count in levels.items() if 0 < count < 2 * highest.memory.total}
    legend = [_swatch(kind) for kind in KINDS]
    legend += [f'<i class="rule {name}"></i>{name.capitalize()}' for name in levels]
    rank = f" on rank {findings.rank}" if findings.rank or len(findings.peaks) > 1 else ""
    remark = f"Step {findings.recorded_step}{rank}. It is highest in {escape(highest.place)}."
    if (peak := findings.peaks[findings.rank]) > HIGHER * highest.memory.total:
        remark += f" The run reached {size(peak)} at another time: in another step, in validation or in a hook."
    return _section(
        "Memory over a step",
        remark,
        chart(findings.points, levels) + f'<ul class="legend">{"".join(f"<li>{item}</li>" for item in legend)}</ul>',
    )


def _by_kind(findings: Findings) -> str:
    if not findings.points:
        return ""
    measured, predicted = highest_of(findings.points).memory, findings.forecast.peak if findings.forecast else None
    pairs = {kind: (getattr(measured, kind), getattr(predicted, kind, None)) for kind in KINDS}
    longest = max(count or 0 for pair in pairs.values() for count in pair)
    rows = [[_swatch(kind), *map(_bytes, pair), _bar(kind, *pair, longest)] for kind, pair in pairs.items()]
    gap = _difference(predicted.total, measured.total) if predicted and not findings.failure else ""
    total = ["Total", _bytes(measured.total), _bytes(predicted.total if predicted else None), gap]
    remark = "The peak that the chart marks, by kind. A bar is measured, and its tick is predicted."
    if findings.forecast and not findings.forecast.budget:
        remark += " The prediction starts from this step's activations, and leaves a margin."
    elif findings.forecast and findings.device.type == "cuda":
        remark += " A budget's prediction also has the CUDA context and the allocator's gaps, as other."
    table = _table("kinds", ["Kind", "Measured", "Predicted", ""], rows, total)
    return _section("Predicted against measured", remark, table)


def _by_block(findings: Findings) -> str:
    if not (blocks := findings.blocks):
        return ""
    longest = max(max(block.use.saved or 0, block.predicted or 0) for block in blocks)
    rows = [
        [
            f"<code>{escape(block.name).replace('.', '.<wbr>')}</code> {_where(block)}",
            _bytes(block.use.saved),
            _bytes(block.predicted),
            _bar("activations", block.use.saved, block.predicted, longest),
        ]
        for block in blocks
    ]
    sums = [_sum(block.use.saved for block in blocks), _sum(block.predicted for block in blocks)]
    remark = "Where each block ran, and what it saves for the backward pass."
    if any(block.use.saved is None for block in blocks):
        remark += " A block is not measured if the step did not reach it, or under your own <code>torch.compile</code>."
    total = [_count(len(blocks), "block"), *map(_bytes, sums), ""]
    head = ["Block", "Saves", "Predicted", ""]
    for row in (head, *rows, total) if sums[1] is None else ():
        del row[2]
    return _section("Blocks", remark, _table("blocks", head, rows, total))


def _where(block: BlockRow) -> str:
    layer, parts = block.layer, ["PyTorch"]
    if layer and not layer.calls:
        parts = ["not called"]
    elif layer:
        share = f" ({layer.ort_flop_share:.0%} of FLOPs)" if layer.engine == "ort" else ""
        parts = [_ENGINES[layer.engine] + share, f"recompute {layer.recompute}"]
        parts += [f"in PyTorch: {layer.fallback}"] if layer.fallback else []
    parts += ["the model's own checkpointing"] if block.use.is_checkpointed else []
    return f'<span class="where">{escape(", ".join(parts))}</span>'


def _by_rank(findings: Findings) -> str:
    if len(findings.peaks) == 1:
        return ""
    rows = [[str(rank), size(peak), _bar("other", peak, None, findings.peak)] for rank, peak in findings.peaks.items()]
    return _section("Ranks", "The largest peak is the one that is logged.", _table("ranks", ["Rank", "Peak", ""], rows))


def _method(findings: Findings) -> str:
    if findings.device.type == "cuda":
        notes = [
            "Memory is what PyTorch has allocated on the device. The CUDA context, cached blocks, NCCL's buffers and "
            "ONNX Runtime's own workspace come on top."
        ]
    else:
        notes = [
            "Memory is the process's resident memory. <i>Other</i> is Python and its libraries, data, buffers, and "
            "freed memory that an allocator keeps for the next step."
        ]
    notes.append("<i>Activations</i> include the temporaries of both passes, and <i>optimizer</i> those of the update.")
    if findings.peak_is_exact:
        notes.append("The peak is of all of training, with its compilation, validation and checkpoints.")
    else:
        notes.append("This system has no high-water mark to reset, so the peak is the largest sample, and may be low.")
    if findings.earlier_peak > findings.peak:
        notes.append(f"Before training began the process had a higher peak, of {size(findings.earlier_peak)}.")
    return f"<footer>{' '.join(notes)}</footer>"


def _section(title: str, remark: str, body: str) -> str:
    return f'<section><h2>{title}</h2><p class="muted">{remark}</p>{body}</section>'


def _table(name: str, head: Sequence[str], rows: Iterable[Sequence[str]], total: Sequence[str] = ()) -> str:
    def row(cells: Sequence[str], tag: str = "td") -> str:
        return f"<tr>{''.join(f'<{tag}>{cell}</{tag}>' for cell in cells)}</tr>\n"

    foot = f"<tfoot>{row(total)}</tfoot>" if total else ""
    return f'<table id="{name}"><thead>{row(head, "th")}</thead><tbody>{"".join(map(row, rows))}</tbody>{foot}</table>'


def _bar(kind: str, measured: int | None, predicted: int | None, longest: int) -> str:
    bar = f'<i class="{kind}" style="width:{measured / longest:.1%}"></i>' if measured else ""
    tick = f'<b style="left:{predicted / longest:.1%}"></b>' if predicted else ""
    return f'<div class="bar">{bar}{tick}</div>'


def _swatch(kind: str) -> str:
    return f'<i class="swatch {kind}"></i>{kind.capitalize()}'


def _prose(text: str) -> str:
    return _CODE.sub(lambda code: f"<code>{code[0].strip('`')}</code>", escape(text, quote=False))


def _bytes(count: int | None) -> str:
    return _UNKNOWN if count is None else size(count) if count else "0"


def _sum(counts: Iterable[int | None]) -> int | None:
    known = [count for count in counts if count is not None]
    return sum(known) if known else None


def _difference(predicted: int, measured: int) -> str:
    return f"{predicted / max(measured, 1) - 1:+.1%}".replace("-", "\N{MINUS SIGN}")


def _rate(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
