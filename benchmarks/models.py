"""Four kinds of model, narrow enough that activations take most of the memory and a step takes seconds."""

from collections.abc import Callable
from typing import Any

import lightning as L
import torch
import transformers as hf

from benchmarks.harness import LanguageModel

VOCABULARY = 8192
WIDTH = 256
_PATCHES = 14


class ImageModel(LanguageModel):
    """Takes the harness's tokens as labels, and makes up an image for each row."""

    def on_before_batch_transfer(self, batch: torch.Tensor, dataloader_idx: int) -> Any:
        images = torch.randn(len(batch), 3, 16 * _PATCHES, 16 * _PATCHES, generator=torch.Generator())
        return {"pixel_values": images, "labels": batch[:, 0]}

    def training_step(self, batch: Any, batch_idx: int) -> torch.Tensor:
        return self.net(**batch).loss


def gpt2(layers: int = 8, width: int = WIDTH) -> L.LightningModule:
    sizes = {"n_embd": width, "n_layer": layers, "n_head": width // 64}
    return LanguageModel(hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=VOCABULARY, **sizes)))


def llama(layers: int = 8, width: int = WIDTH) -> L.LightningModule:
    sizes = {"hidden_size": width, "intermediate_size": 11 * width // 4, "num_attention_heads": width // 64}
    return LanguageModel(hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=layers, **sizes)))


def bart(layers: int = 8, width: int = WIDTH) -> L.LightningModule:
    half = {"layers": layers // 2, "attention_heads": width // 64, "ffn_dim": 4 * width}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in half.items()}
    return LanguageModel(hf.BartForConditionalGeneration(hf.BartConfig(vocab_size=VOCABULARY, d_model=width, **sizes)))


def vit(layers: int = 8, width: int = WIDTH) -> L.LightningModule:
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": width // 64}
    return ImageModel(hf.ViTForImageClassification(hf.ViTConfig(num_hidden_layers=layers, num_labels=1000, **sizes)))


# With the shape of a batch of tokens.
MODELS: dict[str, tuple[Callable[..., L.LightningModule], tuple[int, int]]] = {
    "GPT-2": (gpt2, (16, 256)),
    "Llama": (llama, (16, 256)),
    "BART": (bart, (16, 256)),
    "ViT": (vit, (20, 1)),
}
