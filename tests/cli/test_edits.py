"""Between two starts in one folder, the user edits data, settings and variables."""

import os
import random
import shutil
from argparse import Namespace
from pathlib import Path

import lightning as L
import pytest
import torch
from omegaconf import OmegaConf
from safetensors.torch import load_file
from torch.optim import lr_scheduler

from lightning_memopt import MemOptError
from lightning_memopt.cli.config import build, compose
from lightning_memopt.cli.launching import message_of
from lightning_memopt.cli.settings import Settings
from lightning_memopt.errors import MemOptWarning
from lightning_memopt.recipes.lora import LoraCausalLM
from tests.cli.project import assert_as_if_unbroken, make_project, saved, shell, train_here
from tests.cli.test_run_folder import starts, stop_in_batch
from tests.cli.toy import Toy
from tests.fixtures import write_run
from tests.recipes.test_files import write
from tests.recipes.test_recipes import logged, run

FIXTURES = Path(write_run.__file__).parent
ON_FILES = ("data.path=corpus", "data.sequence_length=8", "trainer.limit_val_batches=0")


@pytest.fixture(autouse=True)
def _project():
    make_project()
    write("corpus/a.txt", "the quick brown fox " * 20)


def holders_of(value, folder):
    return [str(file) for file in Path(folder).rglob("*") if file.is_file() and value.encode() in file.read_bytes()]


class Tracked(LoraCausalLM):
    def __init__(self, tracker, **settings):
        super().__init__(**settings)
        assert self.hparams["tracker"] == tracker == os.environ["TRACKER_KEY"]


class Session:
    """Each public method is an edit. `state` has all that decides what is learned, but for the limit."""

    def __init__(self, generator):
        self._generator, self.steps, self.rate, self.export = generator, 2, 0.01, "corpus/model"
        self.state = {}
        os.environ["DATA"] = "corpus"
        for edit in (self.replace_the_base, self.renew_the_token):
            edit()

    def _draw(self, name):
        self.state[name] = self._generator.getrandbits(60)
        return self.state[name]

    def replace_the_base(self):
        torch.manual_seed(self._draw("base"))
        build(compose(["model=llama_tiny"]).model).net.save_pretrained("base")

    def edit_a_file_and_keep_its_size_and_time(self):
        status = (file := Path(os.environ["DATA"], "a.txt")).stat()
        file.write_text(f"{self._draw('data'):020}" * 20)
        os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))

    def add_a_file(self):
        write(f"{os.environ['DATA']}/more/{self._draw('data')}.jsonl", '{"text": "jumps over the lazy dog"}')

    def name_other_data(self):
        os.environ["DATA"] = f"corpus-{(number := self._draw('data'))}"
        write(f"{os.environ['DATA']}/a.txt", f"{number:020}" * 20)

    def change_the_rate(self):
        self.rate = self._draw("rate") / 2**66

    def raise_the_limit(self):
        self.steps += 1

    def lower_the_limit(self):
        self.steps -= 1
        self._draw("limit")

    def renew_the_token(self):
        os.environ["TRACKER_KEY"] = f"made-up-{self._generator.random()}"

    def copy_all_and_add_notes(self):
        for folder in ("base", os.environ["DATA"]):
            shutil.copytree(Path(folder).rename("moved"), folder, copy_function=shutil.copyfile)
            shutil.rmtree("moved")
            write(f"{folder}/README.md", str(self._generator.random()))

    def start(self, *overrides):
        own = [f"model._target_={__name__}.Tracked", "+model.tracker=${oc.env:TRACKER_KEY}", "model.schedule=constant"]
        inputs = ["model=distilgpt2", "model.pretrained=base", "data.tokenizer=null", "data.path=${oc.env:DATA}"]
        settings = [f"model.learning_rate={self.rate}", f"trainer.max_steps={self.steps}", "strategy.recompute='off'"]
        places = ["run_dir=corpus/run", "data.cache_dir=corpus/cache", f"export_dir={self.export}"]
        run("lora_tiny", *ON_FILES[1:], *inputs, *own, *settings, *places, *overrides)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.exhaustive_but("0")
def test_each_start_gives_the_model_of_a_fresh_run_and_trains_anew_only_for_other_inputs(seed, capsys):
    session = Session(generator := random.Random(seed))
    edits = [name for name in vars(Session) if not name.startswith("_") and name != "start"]
    session.start()
    shutil.copytree(session.export, "fresh")
    for number, edit in enumerate(generator.sample(edits, len(edits))):
        before = repr(session.state)
        getattr(session, edit)()
        capsys.readouterr()
        session.start()
        said = capsys.readouterr().out
        assert ("Moved the earlier run" in said) == (repr(session.state) != before), (edit, said)
        assert "made-up" not in said and not holders_of("made-up", "corpus/run")
        if "Nothing to train" not in said:
            outputs = shutil.ignore_patterns("run", "cache", "model")
            data = shutil.copytree(os.environ["DATA"], f"clean-{number}", ignore=outputs)
            session.start(f"data.path={data}", f"run_dir={data}-run", "data.cache_dir=null", "export_dir=fresh")
        torch.testing.assert_close(*(load_file(f"{each}/model.safetensors") for each in (session.export, "fresh")))
    with pytest.raises(MemOptError, match="export_dir=base would replace base/"):
        session.start("export_dir=base")


def test_the_file_that_has_changed_is_named_and_the_runs_checkpoint_can_still_be_asked_for(capsys):
    def start(steps, *overrides):
        run("finetune_tiny", *ON_FILES, "export_dir=null", f"trainer.max_steps={steps}", *overrides)
        return capsys.readouterr().out.splitlines()[0]

    write("corpus/b.txt", "jumps over the dog")
    start(1)
    write("corpus/a.txt", "the quick green fox " * 20)
    Path("corpus/b.txt").rename("corpus/c.txt")
    changes = "other contents in corpus/a.txt, no corpus/b.txt, the new file corpus/c.txt"
    assert start(1).endswith(f"since this one has {changes}.")
    write("corpus/a.txt", "the quick black fox " * 20)
    said = start(2, "ckpt_path=last", "seed=1")
    assert said.startswith("Carrying on from step 1") and "corpus/a.txt" in said and said.endswith("in spite of seed.")


@pytest.mark.parametrize(
    ("first", "second", "rates"),
    [("constant", "constant", [1, 1]), ("linear", "constant", [1, 1]), ("constant", "linear", [0.5, 0.25])],
)
def test_a_recipe_takes_a_new_rate_decay_and_schedule(first, second, rates):
    common = (*ON_FILES, "export_dir=null")
    run("finetune_tiny", *common, "trainer.max_steps=2", f"model.schedule={first}")
    changed = (f"model.schedule={second}", "model.learning_rate=1e-4", "model.weight_decay=0.5")
    run("finetune_tiny", *common, "trainer.max_steps=4", *changed, "ckpt_path=last")
    assert logged("learning_rate")[2:] == pytest.approx([1e-4 * rate for rate in rates])
    assert [group["weight_decay"] for group in saved("run")["optimizer_states"][0]["param_groups"]] == [0.5, 0]


class Scheduled(Toy):
    def __init__(self, learning_rate, kind, factor=0.5):
        super().__init__(learning_rate)
        self.kind, self.factor = kind, factor

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.learning_rate)
        if self.kind == "none":
            return optimizer
        if self.kind == "sgd":
            return torch.optim.SGD(self.parameters(), self.learning_rate / 2, momentum=0.9)
        if self.kind == "exponential":
            scheduler = lr_scheduler.ExponentialLR(optimizer, self.factor)
        elif self.kind == "plateau":  # which falls at each step
            scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, factor=self.factor, patience=0, threshold=2)
        else:
            scheduler = lr_scheduler.LinearLR(optimizer, self.factor, total_iters=2)
            scheduler = lr_scheduler.SequentialLR(
                optimizer, [scheduler, lr_scheduler.StepLR(optimizer, 1, self.factor)], [2]
            )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step", "monitor": "loss"}}


def rate_in(run_dir="runs/mine"):
    return saved(run_dir)["optimizer_states"][0]["param_groups"][0]["lr"]


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("sequence", "model.learning_rate=0.04"),
        ("sequence", "+model.factor=0.9"),
        ("none", "model.kind=exponential"),
        ("exponential", "model.kind=none"),
        ("exponential", "model.kind=sequence"),
        ("exponential", "model.kind=sgd"),
    ],
)
@pytest.mark.parametrize("stage", [0, 1])
def test_the_users_scheduler_goes_on_as_if_it_had_begun_with_the_new_settings(kind, change, stage):
    own = (f"model._target_={__name__}.Scheduled", f"+model.kind={kind}", f"strategy.zero_stage={stage}")
    stop_in_batch(6, *own)
    train_here(*own, change, "ckpt_path=last")
    train_here(*own, change, "run_dir=fresh")
    assert starts() == [0, 4] and rate_in() == pytest.approx(rate_in("fresh"))


def test_a_rate_that_has_fallen_on_a_plateau_stays_and_a_callback_takes_its_new_patience():
    own = (f"model._target_={__name__}.Scheduled", "+model.kind=plateau")
    early = "+callbacks.early={_target_:lightning.pytorch.callbacks.EarlyStopping,monitor:loss,patience:%d}"
    stop_in_batch(6, *own, early % 5)
    fallen = rate_in()
    train_here(*own, early % 7, "+model.factor=0.1", "ckpt_path=last")
    assert fallen < 0.01 and rate_in() == pytest.approx(fallen * 0.1**2)
    assert [state["patience"] for key, state in saved()["callbacks"].items() if "Early" in key] == [7]


def test_a_finished_run_says_what_has_no_effect(capsys):
    train_here()
    train_here("ckpt_path=last", "model.learning_rate=0.5")
    said = capsys.readouterr().out
    assert "Raise trainer.max_epochs to go on" in said and "no effect: model.learning_rate=0.5" in said


def test_a_run_whose_export_has_failed_is_finished(monkeypatch):
    own = "model._target_=tests.cli.toy.Toy"
    monkeypatch.setattr(Toy, "save_pretrained", lambda *_: 1 / 0, raising=False)
    with pytest.raises(MemOptError, match="cannot be written"):
        train_here(own, "export_dir=out")
    train_here(own, "trainer.accumulate_grad_batches=1")
    assert starts() == [0, 0]


def test_a_limit_below_an_unfinished_runs_step_is_refused():
    stop_in_batch(6)
    with pytest.raises(MemOptError, match=r"at step 4, past trainer\.max_steps=2"):
        train_here("trainer.max_steps=2")


class WithFiles(Toy):
    def __init__(self, learning_rate, folder, samples):
        super().__init__(learning_rate)
        self.samples = samples

    def on_train_batch_end(self, *_):
        write(f"{self.samples}/{self.global_step}.txt", str(random.SystemRandom().random()))


@pytest.mark.parametrize("samples", ["samples", "corpus"])
def test_the_files_that_the_users_class_names_count_unless_it_writes_them(samples):
    own = (f"model._target_={__name__}.WithFiles", "+model.folder=corpus", f"+model.samples={samples}")
    stop_in_batch(2, *own)
    write(f"{samples}/after the last save.txt", "as before a SIGKILL")
    stop_in_batch(6, *own)
    write("corpus/a.txt", "other")
    train_here(*own)
    assert starts() == [0, 2, 0]


class Rows(L.LightningDataModule):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def prepare_data(self):
        write(f"{self.folder}/prepared.txt", str(random.SystemRandom().random()))

    def train_dataloader(self):
        return Toy.train_dataloader(self)


def test_a_datamodule_may_write_before_training_and_what_changes_later_is_an_edit(monkeypatch):
    own = (f"+data._target_={__name__}.Rows", "+data.folder=corpus", "model._target_=tests.cli.toy.Toy")
    stop_in_batch(0, *own)
    stop_in_batch(2, *own)
    with monkeypatch.context() as patch:
        patch.setattr(Toy, "on_train_batch_end", lambda *_: write("corpus/a.txt", "edited"), raising=False)
        stop_in_batch(6, *own)
    train_here(*own)
    assert starts() == [0, 1, 2, 0]


@pytest.mark.parametrize("folder", ["[{path:corpus/a.txt,weight:1}]", "corpus/*.txt", "'${oc.decode:${oc.env:FILES}}'"])
def test_the_users_class_may_name_its_files_in_any_way(folder):
    os.environ["FILES"] = "[corpus/a.txt]"
    own = (f"model._target_={__name__}.WithFiles", f"+model.folder={folder}", "+model.samples=samples")
    for text in ("one", "one", "other"):
        write("corpus/a.txt", text)
        train_here(*own, "trainer.max_epochs=1")
    assert starts() == [0, 0]


def test_a_large_folder_of_the_users_class_is_not_read_and_a_warning_says_so(monkeypatch):
    monkeypatch.setattr("lightning_memopt.cli.inputs._MOST_BYTES", 10)
    with pytest.warns(MemOptWarning, match="`model.folder` names more than"):
        train_here(f"model._target_={__name__}.WithFiles", "+model.folder=corpus", "+model.samples=samples")
    assert "a.txt" not in Path("runs/mine/inputs.json").read_text()


def test_a_finished_run_of_an_earlier_release_notices_edits_from_its_next_start_on():
    own = (f"model._target_={__name__}.WithFiles", "+model.folder=corpus", "+model.samples=samples")
    train_here(*own)
    Path("runs/mine/inputs.json").unlink()
    train_here(*own)
    write("corpus/a.txt", "other")
    train_here(*own)
    assert starts() == [0, 0]


def test_a_number_a_path_or_a_name_counts_whatever_its_variable_is_called():
    def digests(heads, path):
        os.environ.update(KEY_HEADS=heads, DATA_KEY=path)
        from_variables = [
            "model.config.num_key_value_heads='${oc.decode:${oc.env:KEY_HEADS}}'",
            "data.path=${oc.env:DATA_KEY}",
        ]
        own = [f"model._target_={__name__}.Tracked", "+model.tracker=a", "+model.base_name=${oc.env:DATA_KEY}"]
        config = compose(["recipe=lora_tiny", *from_variables, *own])
        return set(Settings(config).digests.values())

    assert len(digests("1", "a") | digests("2", "b")) == 6


def test_another_checkpoint_under_the_same_name_is_another_start():
    stop_in_batch(0, "run_dir=base")
    start = "ckpt_path=base/checkpoints/last.ckpt"
    train_here(start)
    train_here(start)
    stop_in_batch(6, "run_dir=base")
    train_here(start)
    assert starts() == [1, 4]


@pytest.mark.parametrize("version", ["v3", "v4"])
def test_a_stored_run_folder_carries_on_with_a_new_token_and_takes_a_new_rate(version, capsys):
    os.environ.update(write_run.VARIABLES, TRACKER_KEY="made-up-second")
    for folder in ("runs/mine", "rate", "loss"):
        shutil.copytree(FIXTURES / f"{version}-run", folder)
    train_here(*write_run.OVERRIDES)
    assert starts() == [2] and not holders_of("made-up", "runs")
    assert_as_if_unbroken()
    train_here(*write_run.OVERRIDES, "run_dir=rate", "model.learning_rate=0.5", "ckpt_path=last")
    assert rate_in("rate") == 0.5
    os.environ["LOSS"] = "l1"
    train_here(*write_run.OVERRIDES, "run_dir=loss")
    said = capsys.readouterr().out
    assert "since this one has model.loss=${oc.env:LOSS} (with another value)" in said and "made-up" not in said


class Secretive(Toy):
    def __init__(self, learning_rate, **others):
        super().__init__(learning_rate)
        self.save_hyperparameters()

    def on_train_end(self):
        assert self.hparams.held.key == os.environ["TRACKER_KEY"] in self.hparams.nested["urls"][0]
        print(self.hparams.held)
        self.trainer.save_checkpoint(f"{self.trainer.default_root_dir}/weights.ckpt", weights_only=True)


SECRETIVE = f"""
prefix: OTHER
shared: ${{oc.env:TRACKER_KEY}}
model:
  _target_: {__name__}.Secretive
  learning_rate: 0.01
  held: {{_target_: argparse.Namespace, key: "${{shared}}"}}
  nested: {{urls: ["https://${{oc.env:HOST}}/?id=${{model.held.key}}"]}}
  tags: {{mlflow.user: "${{oc.env:TRACKER_KEY}}", 1: one}}
  within: ["user:${{oc.env:PIN_SECRET}}@host", "${{oc.env:${{prefix}}_TOKEN}}"]
  account: ${{oc.decode:${{oc.env:CREDENTIALS}}}}
  password: ${{oc.env:SHORT}}
  database: ${{oc.env:DATABASE}}
  absent: ${{oc.env:ABSENT,the default}}
run_dir: ${{oc.env:SCRATCH}}/run
"""


def use_secrets(number, host="first.invalid"):
    Path("conf/recipe/secretive.yaml").write_text(f"# @package _global_\ndefaults: [mine, _self_]{SECRETIVE}")
    database = f"postgres://user:made-up-{number}@database.invalid/rows"
    os.environ.update(
        TRACKER_KEY=f"made-up-{number}", SHORT=f"#{number}#pw#", DATABASE=database, HOST=host, SCRATCH="my-scratch"
    )
    os.environ.update(PIN_SECRET=f"#pw#{number}", OTHER_TOKEN=f"made-up-other-{number}")
    os.environ["CREDENTIALS"] = f"{{user: me, code: made-up-code-{number}}}"
    return "recipe=secretive", "trust_checkpoint=true"


def test_no_value_of_a_variable_is_saved_or_shown_and_only_credentials_may_change(capsys):
    stop_in_batch(2, *use_secrets(1))
    train_here(*use_secrets(2))
    train_here(*use_secrets(3, host="second.invalid"))
    with pytest.raises(MemOptError) as raised:
        train_here(*use_secrets(3), "seed=${oc.env:SHORT}")
    said = capsys.readouterr().out + message_of(raised.value)
    assert Path("my-scratch/run/rank0").read_text().split()[2::3] == ["0", "2", "0"]
    assert "since this one has model.nested.urls=" in said
    for value in ("made-up", "#pw#", ".invalid"):
        assert value not in said and not holders_of(value, "my-scratch")
    assert "my-scratch" not in said and OmegaConf.load("my-scratch/run/config.yaml").run_dir == "my-scratch/run"
    hyperparameters = torch.load("my-scratch/run/weights.ckpt", weights_only=False)["hyper_parameters"]
    assert (
        hyperparameters["held"] == Namespace(key="${oc.env:TRACKER_KEY}") and hyperparameters["absent"] == "the default"
    )


@pytest.mark.slow
@pytest.mark.ranks
@pytest.mark.exhaustive
@pytest.mark.parametrize("more", ["strategy.zero_backend=deepspeed", "+strategy.start_method=spawn"])
def test_nor_does_any_other_rank_save_one(more):
    shards = f"trainer.devices=2 strategy.zero_stage=3 strategy.sharded_checkpoints=true {more}"
    result = shell(
        f"memopt train --config-dir conf {' '.join(use_secrets(1))} {shards}", PYTHONPATH=str(FIXTURES.parents[1])
    )
    assert result.returncode == 0 and "${oc.env:TRACKER_KEY}" in result.stdout, result.stderr
    assert "made-up" not in result.stdout + result.stderr and not holders_of("made-up", "my-scratch")
