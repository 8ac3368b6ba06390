"""Two language models, narrow enough that activations take most of the memory and a step takes seconds."""

import lightning as L
import transformers as hf

from benchmarks.harness import LanguageModel

VOCABULARY = 8192
WIDTH = 256


def gpt2(layers: int = 8, width: int = WIDTH) -> L.LightningModule:
    sizes = {"n_embd": width, "n_layer": layers, "n_head": width // 64}
    return LanguageModel(hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=VOCABULARY, **sizes)))


def llama(layers: int = 8, width: int = WIDTH) -> L.LightningModule:
    sizes = {"hidden_size": width, "intermediate_size": 11 * width // 4, "num_attention_heads": width // 64}
    return LanguageModel(hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=layers, **sizes)))


MODELS = {"GPT-2": (gpt2, (16, 256)), "Llama": (llama, (16, 256))}  # each with the shape of its batch
