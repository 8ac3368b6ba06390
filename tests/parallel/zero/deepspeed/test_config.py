"""A DeepSpeed config that people already have works as it is, or is refused once, with every reason."""

import json
import warnings
from pathlib import Path

import pytest
import torch

from lightning_memopt import MemOptError, MemOptStrategy
from lightning_memopt.errors import Notices
from lightning_memopt.parallel.zero.deepspeed import config
from lightning_memopt.parallel.zero.settings import Training
from tests.support.models import Stack
from tests.support.pages import ROOT
from tests.support.training import fit, fit_like_plain, zero

PUBLISHED = ROOT.parent / "shared/fixtures/deepspeed-configs"
needs_published = pytest.mark.skipif(not PUBLISHED.is_dir(), reason="../shared has the published configs")
CPU, DISK = {"device": "cpu"}, {"device": "nvme", "nvme_path": "/swap"}


def zero_section(**settings):
    return {"zero_optimization": settings}


def settings_of(user_config, **options):
    return MemOptStrategy(deepspeed_config=user_config, **options)._options.zero


def warning_of(settings, **training):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        config.review(settings, Training(**training), Notices())
    assert len(caught) <= 1
    return str(caught[0].message) if caught else ""


def built(settings, parameters=(600, 400)):
    return config.build(settings, config.ModelSizes(parameters, []), torch.float32, torch.device("cpu"), 2, None)


@needs_published
@pytest.mark.parametrize(
    ("name", "stage", "offload"),
    [
        ("axolotl_zero1", 1, None),
        ("axolotl_zero1_torch_compile", 1, None),
        ("axolotl_zero2_torch_compile", 2, "optimizer"),
        ("axolotl_zero3", 3, None),
        ("axolotl_zero3_bf16", 3, None),
        ("axolotl_zero3_bf16_cpuoffload_all", 3, "all"),
        ("axolotl_zero3_bf16_cpuoffload_params", 3, "all"),
        ("llamafactory_ds_z0_config", 0, None),
        ("llamafactory_ds_z2_config", 2, None),
        ("llamafactory_ds_z2_offload_config", 2, "optimizer"),
        ("llamafactory_ds_z3_config", 3, None),
        ("llamafactory_ds_z3_fp8_config", 3, "optimizer"),  # nothing in it asks for 8-bit floats
    ],
)
def test_a_published_config_is_accepted(name, stage, offload):
    settings = settings_of(PUBLISHED / f"{name}.json")
    assert (settings.stage, settings.offload) == (stage, offload)
    assert "no effect" in warning_of(settings, precision="bf16-mixed", clip_norm=1.0, accumulation=2)


@needs_published
@pytest.mark.parametrize("name", ["axolotl_zero1", "llamafactory_ds_z2_offload_config", "llamafactory_ds_z3_config"])
def test_a_published_config_trains_like_ddp(ranks, name):
    def check():
        strategy = zero(None, deepspeed_config=PUBLISHED / f"{name}.json")
        run = fit_like_plain(Stack, strategy, gradient_clip_val=0.1, accumulate_grad_batches=2)
        return run.report.zero_stage, [notice for notice in run.notices if "deepspeed_config" in notice]

    (stage, notices), (_, on_rank_1) = ranks.run(2, check)
    assert str(stage) in name
    assert len(notices) == 1
    assert "fp16.initial_scale_power" in notices[0]
    assert not on_rank_1


@needs_published
def test_a_published_config_with_tensor_parallelism_is_refused():
    with pytest.raises(MemOptError, match=r"remove:\n- tensor_parallel.autotp_size=2: [^\n]*$"):
        warning_of(settings_of(PUBLISHED / "llamafactory_ds_z2_autotp_config.json"))


@pytest.mark.parametrize(
    ("user_config", "options", "expected", "warned"),
    [
        ({}, {}, (1, None, None), ""),
        ({"gradient_clipping": 0}, {"zero_stage": 0}, (0, None, None), ""),
        ({"zero_optimization": False}, {}, (0, None, None), ""),
        (zero_section(stage="auto", offload_param=None), {"zero_stage": 2}, (2, None, None), ""),
        (zero_section(stage=0, offload_optimizer=CPU), {}, (0, None, None), "needs stage 1"),
        (zero_section(stage=2, cpu_offload=True), {}, (2, "optimizer", None), ""),
        (zero_section(stage=2, offload_optimizer=CPU, offload_param=CPU), {}, (2, "optimizer", None), "needs stage 3"),
        (zero_section(stage=2, offload_optimizer=DISK), {}, (2, "optimizer", None), "host memory"),
        (zero_section(offload_param=CPU), {}, (3, "all", None), "along with the weights"),
        (zero_section(offload_optimizer=DISK), {}, (3, "optimizer", "/swap"), ""),
        (zero_section(stage=3, offload_optimizer=DISK, offload_param=CPU), {}, (3, "all", "/swap"), "one place"),
        (zero_section(offload_optimizer=DISK), {"offload_path": "/mine"}, (3, "optimizer", "/mine"), "to /mine"),
        (zero_section(offload_optimizer=CPU), {"offload": "all"}, (3, "all", None), ""),
        (zero_section(offload_param={"device": "none"}), {"offload": "all"}, (3, "all", None), "has chosen"),
    ],
)
def test_the_stage_and_the_offload_come_from_the_config(user_config, options, expected, warned):
    settings = settings_of(user_config, **options)
    stage, offload, path = expected
    assert (settings.stage, settings.offload, settings.offload_path) == (stage, offload, path and Path(path))
    warning = warning_of(settings)
    assert warned in warning if warned else not warning


def test_one_error_lists_every_conflict():
    user_config = {
        **zero_section(stage=2, offload_optimizer={"device": "gpu"}, offload_param=CPU, zero_quantized_weights=True),
        "gradient_clipping": 1.0,
        "gradient_accumulation_steps": 4,
        "bf16": {"enabled": True},
        "fp16": True,
        "fp8": {"format": "e4m3", "enabled": True},
        "communication_data_type": "fp8",
        "tensor_parallel": {"autotp_size": 4},
        "optimizer": {"type": "Adam"},
    }
    with pytest.raises(MemOptError) as caught:
        warning_of(settings_of(user_config, zero_stage=3, offload="optimizer"), clip_norm=0.1)
    assert {line[2:].partition("=")[0] for line in str(caught.value).splitlines()[1:]} == {
        *(f"zero_optimization.{key}" for key in ("stage", "offload_optimizer.device", "offload_param.device")),
        *("zero_optimization.zero_quantized_weights", "gradient_clipping", "gradient_accumulation_steps"),
        *("bf16.enabled", "fp16", "fp8.enabled", "communication_data_type", "tensor_parallel.autotp_size"),
    }


@pytest.mark.parametrize(
    ("user_config", "options", "training", "message"),
    [
        (zero_section(offload_optimizer={"device": "nvme"}), {}, {}, "give the folder"),
        (zero_section(offload_optimizer=CPU), {"offload_path": "swap"}, {}, "contradicts `offload_path`"),
        (zero_section(stage=0), {"sharded_checkpoints": True}, {}, "stage=0.*zero_stage=1"),
        ({"bf16": {"enabled": False}}, {}, {"precision": "bf16-true"}, "32-true"),
        ({"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}, {}, {"precision": "16-mixed"}, "bf16-mixed"),
        ({"gradient_clipping": 1}, {}, {"is_manual": True}, "up to `training_step`"),
    ],
)
def test_a_conflict_is_named_with_its_fix(user_config, options, training, message):
    with pytest.raises(MemOptError, match=message):
        warning_of(settings_of(user_config, **options), **training)


def test_a_deepspeed_config_that_contradicts_the_trainer(ranks):
    def check():
        user_config = {"gradient_clipping": 1.0, "gradient_accumulation_steps": 4, "bf16": {"enabled": True}}
        with pytest.raises(MemOptError, match=r"(?s)gradient_clip_val=1.0.*accumulate_grad_batches=4.*bf16-mixed"):
            fit(Stack, zero(2, deepspeed_config=user_config), gradient_clip_val=0.1, accumulate_grad_batches=2)

    ranks.run(2, check)


def test_what_agrees_or_is_switched_off_needs_no_word():
    user_config = {
        **zero_section(stage=2, _comment="tuned", zero_quantized_weights=False, reduce_bucket_size=10),
        "gradient_clipping": 1,
        "bf16": {"enabled": False},
        "torch_autocast": {"enabled": True, "dtype": "bfloat16"},
        "tensor_parallel": {"autotp_size": 1},
        "curriculum_learning": {"enabled": False, "min_difficulty": 8},
        "gradient_allreduce_op": "mean",
    }
    assert not warning_of(settings_of(user_config), clip_norm=1.0, precision="bf16-mixed")
    assert not warning_of(settings_of(user_config), is_fitting=False)


def test_what_has_no_effect_is_named_and_never_reaches_deepspeed():
    user_config = {
        "optimizer": {"type": "Adam"},
        "train_batch_size": 8,
        "fp16": {"loss_scale": 8},
        "zero_force_ds_cpu_optimizer": True,
        "zero_optimisation": {"stage": 3},
    }
    warning = warning_of(settings_of(user_config))
    assert all(name in warning for name in user_config)
    assert built(settings_of(user_config)) == built(settings_of({}))


@pytest.mark.parametrize("options", [{"zero_stage": 0}, {"zero_backend": "torch"}])
def test_tuning_has_no_effect_without_deepspeed(options):
    assert "overlap_comm" in warning_of(settings_of(zero_section(overlap_comm=True), **options))


def test_tuning_is_kept_but_no_bucket_outgrows_the_model():
    tuning = {"reduce_bucket_size": 5e8, "allgather_bucket_size": 100, "max_reuse_distance": 1e9}
    settings = settings_of(zero_section(stage=3, offload_optimizer=CPU | {"pin_memory": True}, **tuning))
    section = built(settings)["zero_optimization"]
    assert 1000 <= section["reduce_bucket_size"] < 1010
    assert (section["allgather_bucket_size"], section["stage3_max_reuse_distance"]) == (100, 1e9)
    assert not section["offload_optimizer"]["pin_memory"]
    assert built(settings, [10**9])["zero_optimization"]["reduce_bucket_size"] == 5e8


def test_a_setting_that_deepspeed_rejects():
    with pytest.raises(MemOptError, match=r"(?s)deepspeed_config.*reduce_buckets"):
        fit(Stack, zero(2, deepspeed_config=zero_section(reduce_buckets=1)))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_people_save_it(tmp_path, encoding):
    text = '{\r\n  // für zwei GPUs\r\n  "zero_optimization": {"stage": 2, "reduce_bucket_size": 5e8,},\r\n}\r\n'
    (tmp_path / "config.json").write_bytes(text.encode(encoding))
    assert settings_of("config.json").user_config == zero_section(stage=2, reduce_bucket_size=5e8)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "config.json.*not a readable JSON"),
        ("", "it is empty"),
        ('{"zero_optimization": {"stage": 2}', "not a readable JSON.*line 1"),
        ("{} /* to do", "not a readable JSON"),
        ("[]", "a JSON object"),
        (json.dumps(zero_section(stage=4)), "stage=4 is not valid"),
        ("zero_optimization:\n  stage: 2\n", "must be an object"),
    ],
)
def test_a_file_that_is_no_config(tmp_path, text, message):
    if text is not None:
        (tmp_path / "config.json").write_text(text)
    with pytest.raises(MemOptError, match=message):
        warning_of(settings_of("config.json"))
