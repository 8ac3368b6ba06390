"""A few replies of the tuned model, printed when training ends."""

import textwrap
from typing import Any

import lightning as L
import torch

from lightning_memopt import MemOptError
from lightning_memopt.device import HOST, device_of, heap
from lightning_memopt.trainer.strategy import StrategyMixin


class SampleReplies(L.Callback):
    """Rank 0 answers `count` prompts of a `ChatData` greedily. The strategy has ended by then, so weights are full."""

    def __init__(self, count: int = 3, max_new_tokens: int = 64) -> None:
        if count < 0 or max_new_tokens < 1:
            raise MemOptError("Sample replies need a `count` of at least 0, and `max_new_tokens` of at least 1.")
        self.count, self.max_new_tokens = count, max_new_tokens

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        if not trainer.is_global_zero:
            return
        data, net, was_training = trainer.datamodule, pl_module.net, pl_module.net.training
        tokenizer, own = data.tokenizer, net.generation_config.eos_token_id
        ends = [end for end in (*(own if isinstance(own, list) else [own]), tokenizer.eos_token_id) if end is not None]
        strategy = trainer.strategy
        is_budgeted = isinstance(strategy, StrategyMixin) and device_of(strategy.root_device).is_host
        budget = strategy.report().memory_budget if is_budgeted else None
        net.eval()
        for question, prompt in data.prompts(self.count):
            tokens = torch.tensor([prompt], device=pl_module.device)
            count = min(self.max_new_tokens, data.sequence_length - len(prompt))
            # Without the cache each token takes a whole forward pass. The other half is for that of the prompt.
            is_tight = budget and _cache_bytes(net, tokens[:, :1]) * (len(prompt) + count) > _room(budget) / 2
            output = net.generate(
                input_ids=tokens,
                attention_mask=torch.ones_like(tokens),
                max_new_tokens=count,
                do_sample=False,
                eos_token_id=ends or None,
                pad_token_id=ends[0] if ends else None,
                **({"use_cache": False} if is_tight else {}),
            )
            reply = tokenizer.decode(output[0, len(prompt) :], skip_special_tokens=True)
            print(f"\nUser: {textwrap.shorten(question, 300, placeholder=' ...')}\nAssistant: {reply.strip()}")
        net.train(was_training)


@torch.no_grad()
def _cache_bytes(net: Any, token: torch.Tensor) -> int:
    """Returns what the key-value cache takes for each token."""
    cache = getattr(net(input_ids=token, use_cache=True), "past_key_values", None)
    held = (getattr(layer, name, None) for layer in getattr(cache, "layers", ()) for name in ("keys", "values"))
    return sum(each.nbytes for each in held if each is not None)


def _room(budget: int) -> int:
    heap.trim()
    return budget - HOST.in_use()
