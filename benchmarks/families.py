"""Twelve kinds of model, with made-up data. They are narrow, so that activations take most of the memory."""

import copy
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import lightning as L
import torch
import torch.nn.functional as F
import transformers as hf
from torch import Tensor, nn

Batch = dict[str, Tensor]
WORDS = 4096


class Family(L.LightningModule):
    """`batch(rows, share)` makes one whose other sizes are that share of the largest."""

    rows: int  # of a batch that takes plain Lightning a few hundred MiB

    def loss(self, batch: Batch) -> Tensor:
        return self.net(**batch).loss

    def training_step(self, batch: Batch, batch_idx: int) -> Any:
        return self.loss(batch)

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self.log("validation_loss", self.loss(batch), batch_size=1)

    def configure_optimizers(self) -> Any:
        return adam(self)


def adam(module: nn.Module) -> torch.optim.Optimizer:
    # With the default epsilon, Adam turns the rounding noise of a gradient that should be 0 into a full step.
    return torch.optim.AdamW([weight for weight in module.parameters() if weight.requires_grad], 1e-4, eps=1e-4)


def scaled(largest: int, share: float, multiple: int = 1) -> int:
    return multiple * round(largest * share / multiple)


def words(rows: int, length: int) -> Tensor:
    return torch.randint(5, WORDS, (rows, length))


class UNet(Family):
    rows = 12

    def __init__(self) -> None:
        super().__init__()

        def stage(source: int, width: int) -> nn.Module:
            halves = [
                (nn.Conv2d(each, width, 3, padding=1), nn.GroupNorm(4, width), nn.SiLU()) for each in (source, width)
            ]
            return nn.Sequential(*halves[0], *halves[1])

        self.down = nn.ModuleList(stage(*pair) for pair in pairwise((3, 16, 32, 64)))
        self.up = nn.ModuleList([stage(96, 32), stage(48, 16)])
        self.head = nn.Conv2d(16, 4, 1)

    @staticmethod
    def batch(rows: int, share: float) -> Batch:
        side = scaled(128, share, 4)
        return {"image": torch.randn(rows, 3, side, side), "mask": torch.randint(4, (rows, side, side))}

    def loss(self, batch: Batch) -> Tensor:
        skips = [self.down[0](batch["image"])]
        for stage in self.down[1:]:
            skips.append(stage(F.max_pool2d(skips[-1], 2)))
        hidden = skips.pop()
        for stage in self.up:
            hidden = stage(torch.cat([F.interpolate(hidden, scale_factor=2), skips.pop()], 1))
        return F.cross_entropy(self.head(hidden), batch["mask"])


class ResNet(Family):
    rows = 32

    def __init__(self) -> None:
        super().__init__()
        config = hf.ResNetConfig(embedding_size=16, hidden_sizes=[64, 96, 128], depths=[3, 3, 2], num_labels=10)
        self.net = hf.ResNetForImageClassification(config)

    @staticmethod
    def batch(rows: int, share: float) -> Batch:
        side = scaled(192, share, 8)
        return {"pixel_values": torch.randn(rows, 3, side, side), "labels": torch.randint(10, (rows,))}


class _Modulated(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.modulation, self.qkv = nn.Linear(width, 6 * width), nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width))

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        shift, scale, gate, *for_mlp = self.modulation(F.silu(condition))[:, None].chunk(6, -1)
        heads = self.qkv(F.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift).unflatten(-1, (3, 2, -1))
        mixed = F.scaled_dot_product_attention(*heads.permute(2, 0, 3, 1, 4))
        x = x + gate * self.out(mixed.transpose(1, 2).flatten(2))
        shift, scale, gate = for_mlp
        return x + gate * self.mlp(F.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift)


class DiT(Family):
    rows = 48

    def __init__(self) -> None:
        super().__init__()
        self.patches, self.time = nn.Conv2d(4, 64, 2, 2), nn.Embedding(100, 64)
        self.blocks, self.head = nn.ModuleList(_Modulated(64) for _ in range(8)), nn.Linear(64, 16)

    @staticmethod
    def batch(rows: int, share: float) -> Batch:
        side = scaled(24, share, 2)
        return {"latent": torch.randn(rows, 4, side, side), "time": torch.randint(100, (rows,))}

    def loss(self, batch: Batch) -> Tensor:
        noise = torch.randn_like(batch["latent"])
        hidden, condition = self.patches(batch["latent"] + noise).flatten(2).mT, self.time(batch["time"])
        for block in self.blocks:
            hidden = block(hidden, condition)
        return F.mse_loss(self.head(hidden), F.unfold(noise, 2, stride=2).mT)


class Speech(Family):
    rows = 32

    def __init__(self) -> None:
        super().__init__()
        self.front = nn.Conv1d(40, 64, 3, padding=1)
        self.lstm, self.head = nn.LSTM(64, 64, 4, batch_first=True, bidirectional=True), nn.Linear(128, 29)

    @staticmethod
    def batch(rows: int, share: float) -> Batch:
        frames = scaled(320, share)
        lengths = torch.randint(frames // 2, frames + 1, (rows,))
        return {"audio": torch.randn(rows, 40, frames), "lengths": lengths, "text": torch.randint(1, 29, (rows, 20))}

    def loss(self, batch: Batch) -> Tensor:
        scores = self.head(self.lstm(self.front(batch["audio"]).relu().mT)[0]).log_softmax(-1)
        lengths = torch.full_like(batch["lengths"], batch["text"].shape[1])
        return F.ctc_loss(scores.transpose(0, 1), batch["text"], batch["lengths"], lengths)


class Whisper(Family):
    rows = 32

    def __init__(self) -> None:
        super().__init__()
        half = {"layers": 4, "attention_heads": 2, "ffn_dim": 256}
        sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in half.items()}
        marks = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 1)
        config = hf.WhisperConfig(vocab_size=WORDS, d_model=64, max_source_positions=200, **sizes, **marks)
        self.net = hf.WhisperForConditionalGeneration(config)

    @staticmethod
    def batch(rows: int, share: float) -> Batch:
        return {"input_features": torch.randn(rows, 80, 400), "labels": words(rows, scaled(64, share))}


class _Messages(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.message = nn.Sequential(nn.Linear(2 * width, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU())
        self.update, self.norm = nn.GRUCell(width, width), nn.LayerNorm(width)

    def forward(self, nodes: Tensor, edges: Tensor) -> Tensor:
        messages = self.message(torch.cat([nodes[edges[0]], nodes[edges[1]]], 1))
        return self.norm(self.update(torch.zeros_like(nodes).index_add(0, edges[1], messages), nodes))


class GraphNetwork(Family):
    """Calls one module in a loop."""

    rows = 200

    def __init__(self) -> None:
        super().__init__()
        self.atoms, self.step, self.head = nn.Embedding(20, 48), _Messages(48), nn.Linear(48, 1)

    @staticmethod
    def batch(rows: int, share: float) -> Batch:
        atoms = scaled(30, share)
        edges = torch.randint(atoms, (2, rows, 4 * atoms)) + atoms * torch.arange(rows)[:, None]
        molecule = torch.arange(rows).repeat_interleave(atoms)
        kinds = torch.randint(20, molecule.shape)
        return {"atoms": kinds, "edges": edges.flatten(1), "molecule": molecule, "energy": torch.randn(rows)}

    def loss(self, batch: Batch) -> Tensor:
        nodes = self.atoms(batch["atoms"])
        for _ in range(8):
            nodes = self.step(nodes, batch["edges"])
        energy = torch.zeros_like(batch["energy"]).index_add(0, batch["molecule"], self.head(nodes)[:, 0])
        return F.mse_loss(energy / 30, batch["energy"])


class _Triangle(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.sides, self.out = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.Linear(width, width)

    def forward(self, pairs: Tensor) -> Tensor:
        left, right = F.glu(self.sides(self.norm(pairs))).chunk(2, -1)
        return self.out(F.layer_norm(torch.einsum("bikc,bjkc->bijc", left, right), pairs.shape[-1:]))


class _PairBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.triangle, self.attention = _Triangle(width), nn.MultiheadAttention(width, 2, batch_first=True)
        self.transition = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.ReLU(), nn.Linear(4 * width, width)
        )

    def forward(self, pairs: Tensor) -> Tensor:
        pairs = pairs + self.triangle(pairs)
        rows = pairs.flatten(0, 1)
        pairs = pairs + self.attention(rows, rows, rows, need_weights=False)[0].view_as(pairs)
        return pairs + self.transition(pairs)


class Protein(Family):
    rows = 2

    def __init__(self) -> None:
        super().__init__()
        self.left, self.right, self.head = nn.Embedding(21, 32), nn.Embedding(21, 32), nn.Linear(32, 16)
        self.blocks = nn.Sequential(*(_PairBlock(32) for _ in range(6)))

    @staticmethod
    def batch(rows: int, share: float) -> Batch:
        length = scaled(96, share)
        return {"residues": torch.randint(21, (rows, length)), "distances": torch.randint(16, (rows, length, length))}

    def loss(self, batch: Batch) -> Tensor:
        pairs = self.left(batch["residues"])[:, :, None] + self.right(batch["residues"])[:, None]
        return F.cross_entropy(self.head(self.blocks(pairs)).movedim(-1, 1), batch["distances"])


_DECODER = {"vocab_size": WORDS, "hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}


class Experts(Family):
    rows = 32

    def __init__(self) -> None:
        super().__init__()
        config = hf.MixtralConfig(**_DECODER, intermediate_size=128, num_hidden_layers=6, num_local_experts=4)
        self.net = hf.MixtralForCausalLM(config)

    @staticmethod
    def batch(rows: int, share: float) -> Batch:
        return dict.fromkeys(("input_ids", "labels"), words(rows, scaled(128, share)))


class T5(Family):
    rows = 24

    def __init__(self) -> None:
        super().__init__()
        sizes = {"d_model": 64, "d_kv": 32, "d_ff": 256, "num_layers": 4, "num_heads": 2}
        self.net = hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=WORDS, decoder_start_token_id=0, **sizes))

    @staticmethod
    def batch(rows: int, share: float) -> Batch:
        return {"input_ids": words(rows, scaled(128, share)), "labels": words(rows, scaled(48, share))}


class GAN(Family):
    rows = 48

    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False

        def layers(convolution: Callable[..., nn.Module], widths: tuple[int, ...]) -> list[nn.Module]:
            def unit(source: int, width: int) -> list[nn.Module]:
                refine = [nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width), nn.LeakyReLU(0.2)]
                return [convolution(source, width, 4, 2, 1), nn.BatchNorm2d(width), nn.LeakyReLU(0.2), *refine]

            return [layer for pair in pairwise(widths) for layer in unit(*pair)]

        self.generator = nn.Sequential(*layers(nn.ConvTranspose2d, (8, 32, 16, 8)), nn.Conv2d(8, 3, 1), nn.Tanh())
        self.critic = nn.Sequential(*layers(nn.Conv2d, (3, 16, 24, 32)), nn.Conv2d(32, 1, 1))

    @staticmethod
    def batch(rows: int, share: float) -> Batch:
        side = scaled(96, share, 8)
        return {"real": torch.randn(rows, 3, side, side), "noise": torch.randn(rows, 8, side // 8, side // 8)}

    def loss(self, batch: Batch) -> Tensor:
        return F.softplus(-self.critic(self.generator(batch["noise"]))).mean()

    def critic_loss(self, batch: Batch) -> Tensor:
        fake = self.generator(batch["noise"]).detach()
        return F.softplus(-self.critic(batch["real"])).mean() + F.softplus(self.critic(fake)).mean()

    def training_step(self, batch: Batch, batch_idx: int) -> Any:
        for optimizer, objective in zip(self.optimizers(), (self.loss, self.critic_loss), strict=True):
            self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            self.manual_backward(loss := objective(batch))
            optimizer.step()
            self.untoggle_optimizer(optimizer)
        return {"loss": loss.detach()}

    def configure_optimizers(self) -> Any:
        return [adam(self.generator), adam(self.critic)]


class DPO(Family):
    rows = 16

    def __init__(self) -> None:
        super().__init__()
        sizes = _DECODER | {"vocab_size": 1024, "intermediate_size": 256, "num_hidden_layers": 8}
        self.net = hf.MistralForCausalLM(hf.MistralConfig(**sizes))
        self.reference = copy.deepcopy(self.net).requires_grad_(False)

    @staticmethod
    def batch(rows: int, share: float) -> Batch:
        return {"pairs": words(2 * rows, scaled(128, share)) % 1024}

    def loss(self, batch: Batch) -> Tensor:
        def likelihood(model: nn.Module) -> Tensor:
            scores = model(input_ids=batch["pairs"]).logits[:, :-1].log_softmax(-1)
            return scores.gather(-1, batch["pairs"][:, 1:, None]).sum((1, 2))

        with torch.no_grad():
            expected = likelihood(self.reference)
        chosen, rejected = (likelihood(self.net) - expected).chunk(2)
        return -F.logsigmoid(0.1 * (chosen - rejected)).mean()


class Chat(Family):
    """Is tuned on the answers of padded conversations, and logs its accuracy on them."""

    rows = 24

    def __init__(self) -> None:
        super().__init__()
        self.net = hf.Qwen2ForCausalLM(hf.Qwen2Config(**_DECODER, intermediate_size=256, num_hidden_layers=6))

    @staticmethod
    def batch(rows: int, share: float) -> Batch:
        length = scaled(160, share)
        ids, positions = words(rows, length), torch.arange(length)
        is_text = positions < torch.randint(length // 2, length + 1, (rows, 1))
        labels = ids.where(is_text & (positions > length // 4), -100)
        return {"input_ids": ids, "attention_mask": is_text.long(), "labels": labels}

    def loss(self, batch: Batch) -> Tensor:
        output, targets = self.net(**batch), batch["labels"][:, 1:]
        is_right = output.logits[:, :-1].argmax(-1) == targets
        self.log("accuracy", is_right[targets != -100].float().mean(), batch_size=1)
        return output.loss


FAMILIES: dict[str, Any] = {
    "U-Net": UNet,
    "ResNet": ResNet,
    "DiT": DiT,
    "LSTM-CTC": Speech,
    "Whisper": Whisper,
    "Graph": GraphNetwork,
    "Protein": Protein,
    "Mixtral": Experts,
    "T5": T5,
    "GAN": GAN,
    "DPO": DPO,
    "Chat": Chat,
}
