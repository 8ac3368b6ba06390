"""Tiny models with their data, as LightningModules that record what they learn."""

from functools import partial

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn

VOCABULARY = 61
WIDTH = 16


class Task(L.LightningModule):
    """`net(**batch)` returns the loss, or an output that has one."""

    def __init__(self, net, optimizer=None):
        super().__init__()
        self.net = net
        self.make_optimizer = optimizer or adamw
        self.losses = []
        self.validation_losses = []

    def loss(self, batch):
        output = self.net(**batch)
        return getattr(output, "loss", output)

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.losses.append(loss.item())
        return loss

    def validation_step(self, batch, batch_idx):
        self.validation_losses.append(self.loss(batch).item())

    def test_step(self, batch, batch_idx):
        self.validation_step(batch, batch_idx)

    def predict_step(self, batch, batch_idx):
        return self.loss(batch)

    def configure_optimizers(self):
        return self.make_optimizer(self)


def adamw(model):
    # With the default epsilon, Adam turns the rounding noise of a gradient that should be 0 into a full step.
    return torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-3, weight_decay=0.1)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


class Residual(nn.Module):
    def __init__(self, dropout=0.0, width=WIDTH):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 2 * width + 1)
        self.down = nn.Linear(2 * width + 1, width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        return x + self.down(self.dropout(torch.tanh(self.up(self.norm(x)))))


class Stack(nn.Module):
    """A language model of the given blocks, whose sizes no small number of ranks divides."""

    def __init__(self, blocks=None, tied=False, width=WIDTH):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.ModuleList(blocks or [Residual(width=width) for _ in range(3)])
        self.head = nn.Linear(width, VOCABULARY)
        if tied:
            self.head.weight = self.embed.weight

    def body(self, x):
        for block in self.blocks:
            x = block(x)
        return x

    def forward(self, input_ids, labels):
        return F.cross_entropy(self.head(self.body(self.embed(input_ids))).flatten(0, 1).float(), labels.flatten())


class Attending(nn.Module):
    """Grouped-query attention from one fused layer, with a norm on each head and counts of heads as attributes."""

    PLAN = {
        "*.qkv": (2, 1, 1),
        "*.out": "row",
        "*.query_norm": "shared",
        "*.blocks.*_heads": "divide",
    }

    def __init__(self):
        super().__init__()
        self.query_heads, self.key_heads = 4, 2
        self.qkv = nn.Linear(WIDTH, 8 * 6)
        self.query_norm = nn.LayerNorm(6)
        self.out = nn.Linear(4 * 6, WIDTH)

    def forward(self, x):
        heads = self.qkv(x).unflatten(-1, (-1, 6)).transpose(1, 2)
        query, key, value = heads.split([self.query_heads, self.key_heads, self.key_heads], 1)
        mixed = F.scaled_dot_product_attention(self.query_norm(query), key, value, is_causal=True, enable_gqa=True)
        return x + self.out(mixed.transpose(1, 2).flatten(2))


def attending():
    return Stack([Attending(), Attending()], tied=True)


class ConvBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 3, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(3)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        return x + self.relu(self.norm(self.conv(x)))


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(ConvBlock(), ConvBlock())
        self.head = nn.Linear(3, 2)

    def forward(self, pixel_values, labels):
        return F.cross_entropy(self.head(self.blocks(pixel_values).mean((2, 3))), labels)


class Encoder(Stack):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(WIDTH, 2, 24, dropout=0.1, batch_first=True)
        self.blocks = nn.TransformerEncoder(layer, 2)

    def body(self, x):
        return self.blocks(x)


def gpt2(layers=2, **settings):
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": VOCABULARY, "n_embd": WIDTH, "n_head": 2, "n_positions": 64}
    return GPT2LMHeadModel(GPT2Config(n_layer=layers, bos_token_id=0, eos_token_id=0, **sizes | settings))


def _sizes(layers):
    return {"hidden_size": WIDTH, "intermediate_size": 24, "num_hidden_layers": layers, "num_attention_heads": 4}


def llama(layers=2, **settings):
    from transformers import LlamaConfig, LlamaForCausalLM

    return LlamaForCausalLM(
        LlamaConfig(num_key_value_heads=2, **_sizes(layers) | {"vocab_size": VOCABULARY} | settings)
    )


def bert():
    from transformers import BertConfig, BertForMaskedLM

    return BertForMaskedLM(BertConfig(vocab_size=VOCABULARY, **_sizes(2)))


def bart(**settings):
    from transformers import BartConfig, BartForConditionalGeneration

    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 24}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    return BartForConditionalGeneration(BartConfig(vocab_size=VOCABULARY, d_model=WIDTH, **sizes | settings))


WITHOUT_DROPOUT = {
    "llama": llama,
    "gpt2": partial(gpt2, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0),
    "bart": partial(bart, dropout=0.0),
}


def vit():
    from transformers import ViTConfig, ViTForImageClassification

    return ViTForImageClassification(ViTConfig(image_size=8, patch_size=4, **_sizes(2)))


def tokens(shapes=((4, 8),) * 4, seed=0):
    generator = torch.Generator().manual_seed(seed)
    batches = [torch.randint(3, VOCABULARY, shape, generator=generator) for shape in shapes]
    return [{"input_ids": batch, "labels": batch} for batch in batches]


def images(count=4, size=4, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [
        {"pixel_values": torch.randn(size, 3, 8, 8, generator=generator), "labels": torch.arange(size) % 2}
        for _ in range(count)
    ]


ZOO = {
    "gpt2": (gpt2, tokens),
    "llama": (llama, tokens),
    "bert": (bert, tokens),
    "bart": (bart, tokens),
    "vit": (vit, images),
    "conv": (ConvNet, images),
    "encoder": (Encoder, tokens),
}
