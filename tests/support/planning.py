"""Traces and plans without training."""

import torch

from lightning_memopt.budget.forecast.dry_run import DryRun
from lightning_memopt.budget.prediction import Predictor
from tests.support.models import Task
from tests.support.training import make_trainer


def rehearsal_of(model, setting):
    model = model if isinstance(model, Task) else Task(model.train())
    model.trainer = make_trainer("auto")
    return DryRun(model, None, setting)


def predictor_of(build, batch, setting):
    with torch.device("meta"):
        dry_run = rehearsal_of(build(), setting)
    return Predictor(dry_run.profile(batch), dry_run.state, setting, baseline=0)
