"""What each key of a DeepSpeed config means here. Names are dotted, and one of a section covers all inside it."""

from collections.abc import Iterable
from typing import Any

STAGE = "zero_optimization.stage"
OPTIMIZER_OFFLOAD = "zero_optimization.offload_optimizer"
WEIGHT_OFFLOAD = "zero_optimization.offload_param"


def section_of(name: str, sections: Iterable[str]) -> str | None:
    """Returns the first of `sections` that is the dotted `name` or contains it."""
    return next((section for section in sections if f"{name}.".startswith(f"{section}.")), None)


def _zero(*names: str) -> list[str]:
    return [f"zero_optimization.{name}" for name in names]


# Other spellings that DeepSpeed accepts, or once did.
ALIASES = {
    f"zero_optimization.{name}": f"zero_optimization.stage3_{name}"
    for name in (
        "gather_16bit_weights_on_model_save",
        "max_live_parameters",
        "max_reuse_distance",
        "param_persistence_threshold",
        "prefetch_bucket_size",
    )
} | {"zero_optimization.cpu_offload_use_pin_memory": f"{OPTIMIZER_OFFLOAD}.pin_memory"}
OFFLOAD_SWITCHES = {
    "zero_optimization.cpu_offload": OPTIMIZER_OFFLOAD,
    **dict.fromkeys(_zero("cpu_offload_param", "cpu_offload_params"), WEIGHT_OFFLOAD),
}

# These cannot be single values.
SECTIONS = {"zero_optimization", OPTIMIZER_OFFLOAD, WEIGHT_OFFLOAD, "bf16", "fp16"}

# The strategy or the Trainer applies these, so they must agree with it.
COMPARED = {
    STAGE,
    *(f"{section}.{key}" for section in (OPTIMIZER_OFFLOAD, WEIGHT_OFFLOAD) for key in ("device", "nvme_path")),
    *(f"{section}.enabled" for section in ("amp", "bf16", "bfloat16", "fp16", "torch_autocast")),
    "torch_autocast.dtype",
    "gradient_accumulation_steps",
    "gradient_clipping",
}

# The value that DeepSpeed is always given, and why.
FIXED: dict[str, tuple[Any, str]] = {
    "managed_gradient_accumulation": (False, "Lightning counts the accumulation"),
    "zero_allow_untested_optimizer": (True, "the strategy tests the optimizer itself"),
    "zero_force_ds_cpu_optimizer": (False, "`configure_optimizers` gives the optimizer and the scheduler"),
    "zero_optimization.memory_efficient_linear": (False, "it would replace `F.linear` for the whole process"),
}

# Without these a run learns what its module and its Trainer say.
IGNORED = {
    name: reason
    for reason, names in {
        "`configure_optimizers` gives the optimizer and the scheduler": ["optimizer", "scheduler"],
        "the DataLoader makes the batches": ["train_batch_size", "train_micro_batch_size_per_gpu", "elasticity"],
        "the Trainer's precision decides on dtypes and loss scaling": [
            *("amp", "bf16", "bfloat16", "data_types", "fp16", "torch_autocast")
        ],
        "use `recompute`": ["activation_checkpointing"],
        'use engine="inductor"': ["compile"],
        "checkpoints are the strategy's": [
            "nebula",
            *_zero("stage3_gather_16bit_weights_on_model_save", "stage3_gather_fp16_weights_on_model_save"),
        ],
        "this optimization is not available": [
            *("graph_harvesting", "hybrid_engine", "sparse_gradients", f"{OPTIMIZER_OFFLOAD}.ratio"),
            *_zero("mics_hierarchical_params_gather", "mics_shard_size", "parameter_alignment"),
        ],
    }.items()
    for name in names
}

# These are refused if they are switched on, since a run without them is not what the config describes.
UNSUPPORTED = {
    "tensor_parallel": "DeepSpeed's tensor parallelism is not supported. Use the strategy's `tensor_parallel`",
    "fp8": "8-bit floats are not supported",
    **dict.fromkeys(
        ("expert_parallel", "pipeline", "sequence_parallel_size"), "this kind of parallelism is not supported"
    ),
    **dict.fromkeys(
        (
            *("compression_training", "curriculum_learning", "eigenvalue", "gradient_allreduce_op"),
            *("progressive_layer_drop", "quantize_training", "sparse_attention"),
            *_zero("zenflow", "zero_quantized_gradients", "zero_quantized_nontrainable_weights"),
            *_zero("zero_quantized_weights", "zeropp_loco_param"),
        ),
        "it changes what is learned, and is not supported",
    ),
}
DEFAULTS = {"gradient_allreduce_op": "mean"}  # of those that are off with a true value

# DeepSpeed validates what is inside these, but says nothing about an unknown name at the top level.
PASSED_ON = (
    *("aio", "autotuning", "checkpoint", "comet", "comms_logger", "communication_data_type", "csv_monitor"),
    *("data_efficiency", "dataloader_drop_last", "datastates", "deterministic_mode", "disable_allgather"),
    *("disable_python_gc", "dump_state", "flops_profiler", "gradient_predivide_factor", "log_level"),
    *("memory_breakdown", "prescale_gradients", "seq_parallel_communication_data_type", "steps_per_print"),
    *("tensorboard", "timers", "use_data_before_expert_parallelism", "vocabulary_size", "wall_clock_breakdown"),
    *("wandb", "weight_quantization", "zero_optimization"),
)
