"""Traces and plans without training."""

import torch

from lightning_memopt.planner.prediction import Predictor
from lightning_memopt.strategy.rehearsal import Rehearsal
from tests.support.models import Task
from tests.support.training import make_trainer


def rehearsal_of(model, setting):
    model = model if isinstance(model, Task) else Task(model.train())
    model.trainer = make_trainer("auto")
    return Rehearsal(model, None, setting)


def predictor_of(build, batch, setting):
    with torch.device("meta"):
        rehearsal = rehearsal_of(build(), setting)
    return Predictor(rehearsal.profile(batch), rehearsal.state, setting, baseline=0)
