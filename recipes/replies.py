"""A few replies of the tuned model, printed when training ends."""

import textwrap
from typing import Any

import lightning as L
import torch

from lightning_memopt import MemOptError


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
        net.eval()
        for question, prompt in data.prompts(self.count):
            tokens = torch.tensor([prompt], device=pl_module.device)
            output = net.generate(
                input_ids=tokens,
                attention_mask=torch.ones_like(tokens),
                max_new_tokens=min(self.max_new_tokens, data.sequence_length - len(prompt)),
                do_sample=False,
                eos_token_id=ends or None,
                pad_token_id=ends[0] if ends else None,
            )
            reply = tokenizer.decode(output[0, len(prompt) :], skip_special_tokens=True)
            print(f"\nUser: {textwrap.shorten(question, 300, placeholder=' ...')}\nAssistant: {reply.strip()}")
        net.train(was_training)
