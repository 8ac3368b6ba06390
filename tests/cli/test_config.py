import re
from pathlib import Path

import pytest

import lightning_memopt.conf
from lightning_memopt.cli.config import build, compose
from lightning_memopt.cli.main import main
from lightning_memopt.errors import ConfigurationError, MemOptWarning
from tests.cli.project import MINE, make_project

RECIPES = sorted(path.stem for path in Path(lightning_memopt.conf.__file__).with_name("recipe").glob("*.yaml"))


@pytest.fixture(autouse=True)
def _project():
    make_project()


def assert_refused(arguments, message):
    with pytest.raises(ConfigurationError, match=re.escape(message)):
        compose(arguments)
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.lerning_rate=1", "no setting `model.lerning_rate`. Did you mean `model.learning_rate`?"),
        ("+model.lerning_rate=1", "not an argument of Toy. Did you mean `model.learning_rate`?"),
        ("+model.zzz=1", "It takes learning_rate, widths, loss."),
        ("modle.learning_rate=1", "Did you mean `model.learning_rate`?"),
        ("max_steps=1", "Did you mean `trainer.max_steps`?"),
        ("+learning_rate=1", "Did you mean `model.learning_rate`?"),
        ("+sead=1", "Did you mean `seed`?"),
        ("recipy=tiny", "Did you mean `recipe`?"),
        ("recipe=mien", "There is no recipe `mien`. Did you mean `mine`? Choose from chat, "),
        ("trainer.limit_train_batches=1", "put a plus first: +trainer.limit_train_batches=1"),
        ("trainer.limit_train_batchs=1", "Did you mean `trainer.limit_train_batches`?"),
        ("+strategy.find_unused_parameter=true", "Did you mean `strategy.find_unused_parameters`?"),
        ("+trainer.logger.nmae=x", "Did you mean `trainer.logger.name`?"),
        ("+callbacks.checkpont.save_last=true", "Did you mean `callbacks.checkpoint`?"),
        ("model.learning_rate=fast", "model.learning_rate='fast' is not valid. Use a number."),
        ("model.learning_rate=null", "model.learning_rate=null is not valid"),
        ("+model.widths=[1,x]", "Use a list (each a whole number) or null."),
        ("strategy.recompute=layers", "Use off, selective, layer or null. Did you mean `layer`?"),
        ("run_dir=2024", "Put text in quotes"),
        ("trainer.max_steps=1.5", "Use a whole number."),
        ("seed=x", "seed='x' is not valid"),
        ("~model.learning_rate", "Toy needs +model.learning_rate=..."),
        ("model.learning_rate=???", "Set model.learning_rate=..."),
        ("model.learning_rate=${rate}", "`model.learning_rate` cannot be resolved"),
        ("model._target_=toy.Tyo", "toy has no `Tyo`. Did you mean `Toy`?"),
        ("model._target_=nowhere.Toy", "there is no module `nowhere`"),
        ("run_dir=my (1)", "needs quotes"),
        ("--config-dir=absent", "absent does not exist"),
    ],
)
def test_a_mistake_in_an_override_is_named(override, message):
    assert_refused([*MINE, override], message)


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        ("import absent_library", ConfigurationError, "cannot be imported: No module named 'absent_library'"),
        ("import math; math.Toy", AttributeError, "'math' has no attribute 'Toy'"),
    ],
)
def test_a_module_that_fails_on_import_does_not_pass_for_a_missing_one(source, error, message, caplog):
    module = f"raises_{error.__name__}"  # the folders of earlier tests stay on the path
    Path(f"{module}.py").write_text(source)
    with pytest.raises(error, match=message):
        compose([*MINE, f"model._target_={module}.Toy"])
    assert not caplog.records


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (("max_epochs", "max_epoch"), "Did you mean `trainer.max_epochs`?"),
        (("trainer:", "traner:"), "Did you mean `trainer`?"),
        (("# @package _global_", ""), "first line must be `# @package _global_`"),
        (("0.01}", "0.01"), "mine.yaml"),
    ],
)
def test_a_mistake_in_the_users_yaml_is_named(edit, message):
    recipe = Path("conf/recipe/mine.yaml")
    recipe.write_text(recipe.read_text().replace(*edit))
    assert_refused(MINE, message)


def test_a_bare_off_in_yaml_is_off():
    recipe = Path("conf/recipe/mine.yaml")
    recipe.write_text(recipe.read_text().replace('"off"', "off"))
    assert build(compose(MINE).strategy)._options.recompute == "off"


def test_a_module_that_lacks_a_package_says_which():
    Path("needy.py").write_text("import not_installed_anywhere")
    assert_refused([*MINE, "model._target_=needy.Model"], "No module named 'not_installed_anywhere'")


def test_what_is_valid_passes():
    Path("lenient.py").write_text("def model(learning_rate: 'OnlyForTypeCheckers', **kwargs): return kwargs")
    valid = ["+rate=3", "model.learning_rate=${rate}", "trainer.max_steps=1e3", "trainer.enable_progress_bar=0"]
    valid += ["+strategy.timeout={_target_:datetime.timedelta,minutes:5}", "+strategy.static_graph=true"]
    valid += ["strategy.layers=[net.*]", "trainer.precision=bf16", "trainer.devices=[0]", "+trainer.max_time={hours:1}"]
    valid += ["callbacks.checkpoint._target_=lightning_memopt.AggregateCheckpoint", "callbacks.export=null"]
    config = compose([*MINE, *valid, "model._target_=lenient.model", "+model.anything=1"])
    assert repr(config.trainer.max_steps) == "1000" and config.run_dir == "runs/mine"
    assert build(config.model, more=2) == {"anything": 1, "more": 2}
    with pytest.warns(MemOptWarning, match="Nothing uses the setting `trial`"):
        compose([*MINE, "+trial=1"])


def test_the_users_own_primary_config():
    Path("conf/job.yaml").write_text("defaults: [train, _self_, override /recipe: mine]\nseed: 5")
    config = compose(["--config-dir", "conf", "--config-name", "job"])
    assert (config.seed, config.model._target_) == (5, "toy.Toy")


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_shipped_recipe_passes_or_asks_for_a_value(recipe):
    try:
        assert compose([f"recipe={recipe}"]).run_dir == f"runs/{recipe}"
    except ConfigurationError as error:
        assert re.match(r"Set (model|data)\.\w+=\.\.\.", str(error))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["strategy.offload=all", "strategy.zero_stage=2"], "offload='all' needs zero_stage=3"),
        (["--multirun", "model.learning_rate=0.1,fast"], "model.learning_rate='fast' is not valid"),
        (["trainer.accelerator=gpus"], "Trainer: You selected an invalid accelerator"),
        (["ckpt_path=absent.ckpt"], "ckpt_path=absent.ckpt does not exist"),
        (["oops"], "`oops` is not a `key=value`"),
    ],
)
def test_the_command_exits_with_the_message(arguments, message):
    with pytest.raises(SystemExit, match=f"^memopt: {message}"):
        main(["train", *MINE, *arguments])
    assert not list(Path().rglob("config.yaml"))


def test_a_number_of_devices_that_the_launcher_did_not_start_is_refused(monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "job")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    with pytest.raises(SystemExit, match="devices=4, but the job was launched with 2"):
        main(["train", *MINE, "trainer.devices=4"])


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([], "layer"),
        (["strategy.memory_budget=4GiB"], None),
        (["strategy.memory_budget=4GiB", "strategy.recompute=layer"], "layer"),
    ],
)
def test_a_budget_overrides_a_recipes_default_recompute_and_not_the_users(overrides, expected):
    assert compose(["recipe=finetune_tiny", *overrides]).strategy.recompute == expected
