"""Embeddings and heads are split by their rows, which need not divide."""

from functools import partial

import pytest
import torch.nn.functional as F

from tests.support.models import Attending, Stack, Task, llama, tokens
from tests.support.training import assert_like_one_process, fit, held_elements, outcome, tensor_parallel

SIZE = 9001
BATCHES = [{name: ids * 147 for name, ids in batch.items()} for batch in tokens([(4, 48)] * 2)]  # on every rank's rows


class Counting(Task):
    def on_train_batch_end(self, *_):
        self.held = held_elements([self.net.lm_head.weight, self.net.model.embed_tokens.weight])


@pytest.mark.parametrize("stage", [0, 3])
@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("is_chunked", [False, True])
@pytest.mark.exhaustive_but("True-True-3", "True-False-0", "False-True-0")
def test_matches_one_process(ranks, stage, is_tied, is_chunked):
    def build():
        return Counting(llama(1, vocab_size=SIZE, tie_word_embeddings=is_tied, pad_token_id=147 * 40))

    def train():
        run = fit(build, tensor_parallel(stage, chunked_loss=is_chunked), BATCHES, gradient_clip_val=0.3)
        assert run.report.chunked_loss == is_chunked
        assert run.model.held == pytest.approx(2 * SIZE * 16 / (4 if stage else 2), rel=0.001)
        return outcome(run)

    assert_like_one_process(ranks.run(4, train), fit(build, "auto", BATCHES, gradient_clip_val=0.3))


class ByHand(Stack):
    def __init__(self, use):
        super().__init__([Attending()])
        self.use = use

    def forward(self, input_ids, labels):
        return F.cross_entropy(self.use(self, self.body(self.embed(input_ids))).flatten(0, 1), labels.flatten())


USES = {
    "with a bias": lambda model, hidden: model.head(hidden),
    "matmul": lambda model, hidden: hidden @ model.embed.weight.T,
    "functional": lambda model, hidden: F.linear(hidden, model.embed.weight),
    "normalized": lambda model, hidden: F.linear(hidden, F.normalize(model.head.weight)),
}


@pytest.mark.parametrize("use", USES)
def test_any_use_of_the_weight_in_an_own_plan(ranks, use):
    build, plan = partial(ByHand, USES[use]), Attending.PLAN | dict.fromkeys(["*.embed", "*.head"], "vocabulary")
    results = ranks.run(4, lambda: outcome(fit(build, tensor_parallel(3, tensor_parallel_plan=plan))))
    assert_like_one_process(results, fit(build, "auto"))
