"""The manual's snippets run, and its links lead somewhere."""

import importlib.util
import inspect
import json
import re
import shlex
import subprocess
import tomllib
from functools import partial
from pathlib import Path
from types import FunctionType, MethodType
from unittest import mock

import lightning as L
import pytest
import torch
import yaml
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.strategies import DeepSpeedStrategy, StrategyRegistry

import lightning_memopt
from lightning_memopt.cli.config import compose
from lightning_memopt.cli.main import main
from lightning_memopt.cli.train import train
from lightning_memopt.recipes.tokenizer import load_tokenizer
from lightning_memopt.selfcheck.processes import Runner
from tests.support import older_megatron
from tests.support.device import accelerator, require_engine
from tests.support.models import Task, attending, gpt2, tokens
from tests.support.pages import PAGES, ROOT, anchors, links, snippets
from tests.support.training import fit, loader, zero
from tests.support.writers import state_of, write_ort_hdf5
from tests.trainer.test_strategy import run_script

SNIPPETS = [snippet for page in PAGES for snippet in snippets(page)]
STEPS = 3


def each(chosen):
    return pytest.mark.parametrize("snippet", chosen, ids=lambda snippet: f"{snippet.page}#{snippet.heading}")


def written_in(*languages):
    return each([snippet for snippet in SNIPPETS if snippet.language in languages and not snippet.remark])


# Stand-ins for what the reader has


class Model(Task):
    def __init__(self, build=gpt2):
        torch.manual_seed(0)
        super().__init__(build())

    def train_dataloader(self):
        return loader(tokens(), self.trainer)


def _sharded_job():
    fit(gpt2, zero(2, sharded_checkpoints=True), tokens()[:1]).trainer.save_checkpoint("job.ckpt")


def _ort_job():
    weights, state = state_of(fit(gpt2, "auto", tokens()[:1]))
    weights = {name.replace("net.", "model_."): weight for name, weight in weights.items()}
    moments = {name.replace("net.", "model_."): (kept["exp_avg"], kept["exp_avg_sq"]) for name, kept in state.items()}
    Path("ort_job").mkdir()
    write_ort_hdf5("ort_job/{rank}.h5", weights | {"model_.onnx::Mul": torch.ones(1)}, moments, 2, steps=1)


FILES = {
    "job.ckpt": _sharded_job,
    "ort_job/": _ort_job,
    "megatron_job/": lambda: older_megatron.write("megatron_job", older_megatron.gpt2().state_dict(), 2),
}


@pytest.fixture
def _files(snippet, monkeypatch, tmp_path):
    for name, write in FILES.items():
        if name in snippet.code:
            write()
    for other in snippets(snippet.page):
        if name := re.match(r"# ([\w/]+\.\w+)\n", other.code):
            (path := Path(name[1])).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(other.code)
    monkeypatch.syspath_prepend(tmp_path)


# Python


def run_python(code):
    """Executes `code`, and trains with the hooks, the strategy or the Trainer that it leaves behind."""
    model = Model(attending if "tensor_parallel_plan" in code else gpt2)
    names = {name: getattr(lightning_memopt, name) for name in lightning_memopt.__all__}
    names |= {"L": L, "torch": torch, "nn": torch.nn, "F": torch.nn.functional, "model": model, "__name__": "snippet"}
    initialize = L.Trainer.__init__

    def short_run(self, **settings):
        short = {"max_steps": STEPS, "limit_val_batches": 0, "use_distributed_sampler": False}
        short |= {"accelerator": accelerator(), "devices": settings.get("devices", 1)}
        initialize(self, **settings | short)

    with mock.patch.object(L.Trainer, "__init__", short_run):
        exec(code, names)
        functions = {name: value for name, value in names.items() if isinstance(value, FunctionType)}
        hooks = {name: MethodType(function, model) for name, function in functions.items() if hasattr(model, name)}
        vars(model).update(hooks)
        if "trainer" not in names and (hooks or "strategy" in names):
            names["trainer"] = L.Trainer(strategy=names.get("strategy") or zero(1))
        if trainer := names.get("trainer"):
            if trainer.state.fn is None:
                trainer.fit(model)
            assert trainer.global_step == STEPS


@pytest.mark.slow
@pytest.mark.usefixtures("_files")
@written_in("python")
def test_python(snippet, ranks):
    if "strict=True" in snippet.code:
        require_engine("ort")
    if devices := re.search(r"devices=(\d+)", snippet.code):
        ranks.run(int(devices[1]), run_python, snippet.code)
    else:
        run_python(snippet.code)


@pytest.mark.slow
@pytest.mark.cpu
def test_the_tutorial():
    """A small model in a folder of that name stands in for the download."""
    gpt2(vocab_size=256, n_positions=512).save_pretrained("distilbert/distilgpt2")
    load_tokenizer(None).save_pretrained("distilbert/distilgpt2")
    Path("book.txt").write_text((ROOT / "docs/zero.md").read_text() * 3)
    module, fitting, resuming, exporting = (snippet.code for snippet in snippets("docs/tutorial.md"))
    imports = fitting.partition("\n")[0]
    checking = """
exported = AutoModelForCausalLM.from_pretrained("my_model")
assert trainer.global_step == 8 and trainer.ckpt_path.endswith("last.ckpt")
torch.testing.assert_close(exported.state_dict(), model.net.state_dict(), rtol=0, atol=0)
"""
    for parts in ([module, fitting], [module, imports, resuming, exporting, checking]):
        result = run_script("\n".join(parts))
        assert result.returncode == 0, result.stderr
    assert Path("lightning_logs/version_0/memory-report.html").exists()


# Commands


def _memopt(command, *arguments):
    if command == "check":  # tests/selfcheck/test_check.py runs it
        with mock.patch.object(Runner, "run", return_value=[]):
            assert main([command, *arguments]) == 0
    elif command not in ("train", "plan"):
        assert main([command, *arguments]) == 0
    elif "--config-dir" in arguments:  # the page's own module
        train(compose([*arguments, "strategy.engine=torch", "trainer.accelerator=cpu", f"trainer.max_steps={STEPS}"]))
        [saved] = Path("runs").rglob("last.ckpt")
        assert torch.load(saved)["global_step"] == STEPS
    else:  # these download models; tests/recipes trains their tiny variants
        compose(list(arguments))


def _make(*targets):
    subprocess.run(["make", "--dry-run", *targets], cwd=ROOT, check=True, capture_output=True)


def _pip(verb, requirement):
    """tests/test_install.py installs."""
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert verb == "install" and set(re.fullmatch(r"\.\[(.*)\]", requirement)[1].split(",")) <= set(extras)


def _python(flag, module, *arguments):
    """The benchmarks, which take an hour, and the command."""
    if module == "lightning_memopt":
        return _memopt(*arguments)
    source = Path(importlib.util.find_spec(module).origin).read_text()
    assert flag == "-m" and all(f'"{word}"' in source for word in arguments if word.startswith("--"))


@pytest.mark.usefixtures("_files")
@written_in("sh")
def test_commands(snippet):
    programs = {"memopt": _memopt, "make": _make, "pip": _pip, "python": _python}
    for words in filter(None, map(partial(shlex.split, comments=True), snippet.code.replace("\\\n", "").splitlines())):
        programs[words[0]](*words[1:])


# Configs


@written_in("yaml", "json")
def test_configs(snippet, monkeypatch):
    config = (yaml.safe_load if snippet.language == "yaml" else json.loads)(snippet.code)
    assert config
    if "class_path" in snippet.code:
        monkeypatch.setattr("sys.argv", ["main.py"])
        cli = LightningCLI(Task, run=False, args=config | {"model": {"net": "torch.nn.Identity"}})
        assert isinstance(cli.trainer.strategy, lightning_memopt.MemOptStrategy)


# The pages


def test_every_snippet_has_a_known_language():
    assert {snippet.language for snippet in SNIPPETS} <= {"python", "sh", "yaml", "json", "jsonl", "csv", "text"}


@each([snippet for snippet in SNIPPETS if snippet.remark])
def test_a_snippet_that_is_not_run_here_says_why(snippet):
    if elsewhere := re.fullmatch(r"tested in (\S+)::(\w+)", snippet.remark):
        assert f"def {elsewhere[2]}(" in (ROOT / elsewhere[1]).read_text()
    else:
        assert re.match(r"not run: \w", snippet.remark)


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    def leads_somewhere(link):
        file, _, anchor = link.partition("#")
        target = (ROOT / page).parent / file if file else ROOT / page
        return target.exists() and (not anchor or anchor in anchors(target))

    assert [link for link in links(page) if "://" not in link and not leads_somewhere(link)] == []


def test_every_page_is_listed_for_users_or_for_contributors():
    assert set(PAGES) - {*links("README.md"), *links("CONTRIBUTING.md")} <= {"README.md"}


def missing_from(page, names):
    text = (ROOT / page).read_text()
    return [name for name in names if not re.search(rf'`"?{name}"?`', text)]


def test_the_api_page_has_every_public_name_and_option():
    options = set(inspect.signature(lightning_memopt.MemOptStrategy).parameters) - {"kwargs"}
    assert missing_from("docs/options.md", [*lightning_memopt.__all__, *options]) == []


def test_the_migration_page_has_every_name_and_argument_of_deepspeed_strategy():
    registered = [name for name, entry in StrategyRegistry.items() if entry["strategy"] is DeepSpeedStrategy]
    assert missing_from("docs/migrating.md", [*registered, *inspect.signature(DeepSpeedStrategy).parameters]) == []
