"""Megatron's folders: those that megatron-core wrote for the shared fixtures, the older model, and bad input."""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
import safetensors.torch
import torch
from transformers import AutoModelForCausalLM

from lightning_memopt import MemOptError
from lightning_memopt.checkpoint import aggregate, open_checkpoint, reshard
from lightning_memopt.errors import MemOptWarning
from tests.support import older_megatron as older
from tests.support.megatron_core import shared_fixtures
from tests.support.writers import assert_exact, read_all

FOLDERS = pytest.mark.parametrize("folder", ["tp1_pp1_untied", "tp2_pp1_untied", "tp1_pp1_tied", "tp2_pp2_tied"])
FORMATS = pytest.mark.parametrize("format", ["torch", "torch_dist"])
WEIGHTS = older.gpt2().state_dict()
LAYER = "language_model.encoder.layers"


def reference_for(folder):
    return shared_fixtures() / f"tp1_pp1_{folder.rpartition('_')[2]}"


def model_in(rank_folder):
    saved = torch.load(rank_folder / "model_optim_rng.pt", weights_only=False)
    return {name: value for name, value in saved["model"].items() if value is not None}


@contextmanager
def editing(rank_folder, root="saved"):
    path = Path(root, "release", rank_folder, "model_optim_rng.pt")
    yield (saved := torch.load(path, weights_only=False))
    torch.save(saved, path)


def stack_of(saved):
    return saved["model"]["language_model"]["encoder"]


def exported(source, **options):
    aggregate(source, "model", to="huggingface", force=True, **options)
    return AutoModelForCausalLM.from_pretrained("model")


@FOLDERS
@FORMATS
def test_each_fixture_merges_to_its_reference_and_exports_its_logits(folder, format):
    aggregate(shared_fixtures() / folder / format, "merged.ckpt")
    merged, expected = torch.load("merged.ckpt"), model_in(reference_for(folder) / "torch/iter_0000001/mp_rank_00")
    assert_exact(merged["state_dict"], expected)
    assert list(merged["state_dict"]) == list(expected) and merged["global_step"] == 1

    stored = torch.load(reference_for(folder) / "logits.pt")
    for source in (shared_fixtures() / folder / format, "merged.ckpt"):
        torch.testing.assert_close(exported(source)(stored["input_ids"]).logits, stored["logits"], rtol=0, atol=1e-5)


@FORMATS
@pytest.mark.parametrize(("folder", "tp", "pp"), [("tp2_pp1_untied", 2, 1), ("tp2_pp2_tied", 2, 2)])
def test_resharding_makes_the_splits_that_megatron_made(folder, tp, pp, format):
    reshard(reference_for(folder) / format, "new", tp=tp, pp=pp)
    theirs = sorted((shared_fixtures() / folder / "torch/iter_0000001").iterdir())
    assert sorted(path.name for path in Path("new/iter_0000001").iterdir()) == [path.name for path in theirs]
    for rank in theirs:
        assert_exact(model_in(Path("new/iter_0000001", rank.name)), model_in(rank))


def test_any_part_of_a_folder_opens_it():
    for format in ("torch", "torch_dist"):
        root = shared_fixtures() / "tp2_pp2_tied" / format
        for path in (root, *root.rglob("*")):
            assert open_checkpoint(path).topology == {"tensor_parallel": 2, "pipeline_parallel": 2}


def test_transformer_engines_names_are_kept_and_its_norms_are_replicas():
    source = shared_fixtures() / "tp1_pp1_tied"
    reshard(source / "torch_dist", "new", tp=2, megatron_args={"transformer_impl": "transformer_engine"})
    assert model_in(Path("new/iter_0000001/mp_rank_01"))["decoder.layers.1.mlp.linear_fc1.layer_norm_weight"].shape == (
        32,
    )
    assert_exact(exported("new").state_dict(), exported(source / "torch").state_dict())


@pytest.mark.parametrize(("version", "tp", "pp"), [(0, 1, 1), (0, 2, 1), (1.0, 2, 1), (2.0, 4, 1), (3.0, 2, 4)])
def test_the_older_model_of_each_version_is_the_gpt2_it_was_made_from(version, tp, pp):
    older.write("saved", WEIGHTS, tp, pp, version)
    model, tokens = exported("saved"), torch.arange(8)[None]
    assert_exact(model.state_dict(), WEIGHTS)
    torch.testing.assert_close(model(tokens).logits, older.gpt2()(tokens).logits)
    reshard("saved", "new", tp=2, pp=2)
    assert_exact(exported("new").state_dict(), WEIGHTS)


def test_the_older_model_is_resharded_in_its_own_nesting_with_its_trained_padding():
    older.write("saved", WEIGHTS, 4)
    reshard("saved", "new", tp=2, pp=2)
    for rank, stage in ((0, 0), (1, 0), (1, 1)):
        actual = model_in(Path(f"new/iter_0000005/mp_rank_0{rank}_00{stage}"))
        assert_exact(actual, older.stage_model(WEIGHTS, rank, 2, stage, 2))


def test_a_scale_stored_as_its_distance_from_one_moves_the_weight_alone():
    older.write("saved", WEIGHTS, 1, apply_layernorm_1p=True)
    is_scale = {name: "ln_" in name and name.endswith("weight") for name in WEIGHTS}
    assert_exact(exported("saved").state_dict(), {name: value + is_scale[name] for name, value in WEIGHTS.items()})


@pytest.mark.parametrize(
    ("saved", "given", "rows"),
    [
        ({}, {}, 50),
        ({"tokenizer_type": "NullTokenizer"}, {}, 64),
        ({"vocab_size": None}, {"vocab_size": 40}, 40),
        ({"vocab_size": None}, {}, 64),
        ({"vocab_size": 20}, {}, 64),  # it does not explain the padding, so it was not the tokenizer's
    ],
)
def test_padding_goes_if_the_tokenizers_size_is_known(saved, given, rows, recwarn):
    older.write("saved", WEIGHTS, 2, **saved)
    assert exported("saved", megatron_args=given).lm_head.weight.shape[0] == rows
    assert any("vocab_size=N" in str(warning.message) for warning in recwarn) == (rows == 64)


def test_files_without_args_ask_for_what_they_need():
    older.write("saved", WEIGHTS, 1, version=0)
    with editing("mp_rank_00") as saved:
        del saved["args"]
    with pytest.raises(MemOptError, match=r"size=VALUE.*For Hugging Face it also needs num_attention_heads, norm_eps"):
        open_checkpoint("saved")
    given = {"tensor_model_parallel_size": 1, "num_attention_heads": older.HEADS, "norm_epsilon": 1e-5}
    with pytest.warns(UserWarning, match="does not record whether the run set .*openai_gelu"):
        assert_exact(exported("saved", megatron_args=given | {"vocab_size": 50}).state_dict(), WEIGHTS)
    with pytest.raises(MemOptError, match="embeddings for 56 tokens"):
        open_checkpoint("saved", megatron_args=given | {"vocab_size": 57})


def test_an_unknown_tensor_needs_a_rule_even_if_its_shards_are_equal():
    older.write("saved", WEIGHTS, 2)
    for rank in range(2):
        with editing(f"mp_rank_0{rank}") as saved:
            stack_of(saved)["layers.1.adapter.bias"] = torch.zeros(2)
            stack_of(saved)["layers.1.adapter.weight"] = torch.tensor([[0.0, 2.0]]) + rank
    with pytest.raises(MemOptError, match=r"layers\.1\.adapter\.bias of shape \[2\].*Give a rule"):
        open_checkpoint("saved")
    splits = {"*.adapter.bias": 0, "*.adapter.weight": "-1:1,1"}
    weights = read_all(open_checkpoint("saved", splits=splits))[0]
    assert (
        weights[f"{LAYER}.1.adapter.weight"].tolist() == [[0, 1, 2, 3]] and len(weights[f"{LAYER}.1.adapter.bias"]) == 4
    )

    reshard("saved", "new", tp=2, splits=splits)
    assert model_in(Path("new/iter_0000005/mp_rank_01"))["language_model"]["encoder"][
        "layers.1.adapter.weight"
    ].tolist() == [[1, 3]]
    for wrong, message in (
        ({"*.adaptor.*": 0}, "fits none"),
        ({"x": "column"}, "not valid"),
        ({"*adapter*": 2}, "dim 2"),
    ):
        with pytest.raises(MemOptError, match=message):
            open_checkpoint("saved", splits=wrong | splits)
    with pytest.raises(MemOptError, match=r"has a place for .*adapter"):
        exported("saved", splits=splits)


def test_replicas_that_differ_are_named():
    older.write("saved", WEIGHTS, 2, 2)
    with editing("mp_rank_01_001") as saved:
        stack_of(saved)["layers.0.mlp.dense_4h_to_h.bias"][3] += 1
    with pytest.raises(MemOptError, match=r"layers\.2\.mlp\.dense_4h_to_h\.bias .* mp_rank_00_001 and mp_rank_01_001"):
        exported("saved")
    assert [path.name for path in Path().iterdir()] == ["saved"]
    assert_exact(exported("saved", splits={"*_to_h.bias": "first"}).state_dict(), WEIGHTS)

    with editing("mp_rank_00_001") as saved:
        saved["model"]["word_embeddings_for_head"]["weight"][0, 0] += 1
    with pytest.raises(MemOptError, match=r"word_embeddings\.weight .* mp_rank_00_000 and mp_rank_00_001"):
        aggregate("saved", "merged.ckpt")


def positional_optimizer(saved, order):
    """Each moment is its parameter's place in the model."""
    weights = list(stack_of(saved).values())
    state = {position: {"exp_avg": torch.full_like(weights[place], place)} for position, place in enumerate(order)}
    groups = [{"params": list(state), "step": 5}]
    return {
        "optimizer": {"state": state, "param_groups": groups},
        "fp32_from_fp16": [[weights[place] for place in order]],
    }


@pytest.mark.parametrize(
    ("equal", "order", "problem"),
    [
        (False, [6, 3, 0], None),
        (True, [0, 3, 6], None),
        (True, [3, 0, 6], "equal values"),
        (True, [0, 3], "equal values"),
    ],
)
def test_masters_show_whose_state_it_is(equal, order, problem):
    older.write("saved", WEIGHTS, 1)
    with editing("mp_rank_00") as saved:
        stack = stack_of(saved)
        if equal:
            stack["layers.0.post_attention_layernorm.weight"] = stack["layers.0.input_layernorm.weight"].clone()
        saved["optimizer"] = positional_optimizer(saved, order)
    if problem:
        with pytest.raises(MemOptError, match=problem):
            open_checkpoint("saved")
        return
    moments = read_all(open_checkpoint("saved"))[1]
    found = {name: (int(entries["exp_avg"].max()), int(entries["step"])) for name, entries in moments.items()}
    assert found == {f"language_model.encoder.{list(stack)[place]}": (place, 5) for place in order}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda saved: saved.update(iteration=6), "from another save"),
        (lambda saved: vars(saved["args"]).update(num_experts=8), "8 experts, and its files hold none"),
        (lambda saved: vars(saved["args"]).update(num_experts=[8]), "DeepSpeed's mixture-of-experts"),
        (lambda saved: stack_of(saved).update({"layers.0.mlp.router.weight": torch.ones(1)}), "mixture-of-experts"),
        (lambda saved: vars(saved["args"]).update(tensor_model_parallel_size=1 << 40), "rank 2, 3.* is missing"),
        (lambda saved: vars(saved["args"]).update(pipeline_model_parallel_size=1), "mp_rank_00_001 is foreign"),
        (lambda saved: vars(saved["args"]).update(num_layers=6), "6 layers, and its files hold 4"),
        (lambda saved: stack_of(saved).popitem(), "only some of its tensor-parallel ranks have"),
    ],
)
def test_a_folder_that_does_not_add_up_is_refused(damage, message):
    older.write("saved", WEIGHTS, 2, 2)
    with editing("mp_rank_00_000") as saved:
        damage(saved)
    with pytest.raises(MemOptError, match=message):
        open_checkpoint("saved")


def test_a_missing_rank_and_another_backend_are_named():
    older.write("saved", WEIGHTS, 2, 2)
    shutil.rmtree("saved/release/mp_rank_01_001")
    with pytest.raises(MemOptError, match="folder in stage 1 of rank 1 is missing"):
        open_checkpoint("saved")
    Path("metadata.json").write_text(json.dumps({"sharded_backend": "zarr"}))
    Path("common.pt").touch()
    with pytest.raises(MemOptError, match="zarr format is not supported"):
        open_checkpoint(".")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"apply_residual_connection_post_layernorm": True}, "apply_residual_connection_post_layernorm=True"),
        ({"position_embedding_type": "rope"}, "learned positions together with rotary"),
        ({"swiglu": True}, "learned positions together with a gated MLP"),
        ({"group_query_attention": True, "num_query_groups": 2}, "does not fit 4 heads in 2 query groups"),
    ],
)
def test_a_model_that_hugging_face_would_compute_differently_is_refused(settings, message):
    older.write("saved", WEIGHTS, 1, **settings)
    with pytest.raises(MemOptError, match=message):
        exported("saved")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tp": 3}, "4 attention heads do not divide among tp=3"),
        ({"tp": 4, "megatron_args": {"num_key_value_heads": 2}}, "2 query groups"),
        ({"pp": 3}, "4 layers do not divide among pp=3"),
        ({"tp": 0}, "not a positive number"),
        ({"megatron_args": {"make_vocab_size_divisible_by": 1 << 40}}, "more than any vocabulary needs"),
    ],
)
def test_a_topology_that_does_not_divide_is_refused(options, message):
    older.write("saved", WEIGHTS, 1)
    with pytest.raises(MemOptError, match=message):
        reshard("saved", "new", **options)
    assert not Path("new").exists()


def test_other_writers_checkpoints_are_not_taken_for_megatrons():
    safetensors.torch.save_file({"weight": torch.ones(1)}, "plain.safetensors")
    for attempt in (
        exported,
        lambda path: reshard(path, "new"),
        lambda path: open_checkpoint(path, megatron_args={"x": 1}),
    ):
        with pytest.raises(MemOptError, match="Megatron"):
            attempt("plain.safetensors")


def test_force_replaces_only_a_folder_of_the_same_kind():
    older.write("saved", WEIGHTS, 1)
    reshard("saved", "new", tp=2)
    Path("notes").mkdir()
    Path("notes/precious").touch()
    for destination, force, message in (
        ("new", False, "--force"),
        ("notes", True, "something else"),
        ("saved", True, "the source"),
    ):
        with pytest.raises(MemOptError, match=message):
            reshard("saved", destination, force=force)
    reshard("saved", "new", force=True)
    assert [path.name for path in Path("new/iter_0000005").iterdir()] == ["mp_rank_00"]
    assert sorted(path.name for path in Path().iterdir()) == ["new", "notes", "saved"]


def test_objects_among_the_args_are_not_built():
    older.write("saved", WEIGHTS, 1, kind=MemOptWarning())
    with pytest.warns(MemOptWarning, match="`args` holds objects"):
        reshard("saved", "new")
    assert open_checkpoint("new").trainer["args"]["kind"] == "<lightning_memopt.errors.MemOptWarning>"
