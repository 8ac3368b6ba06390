"""Optimizers that are not element-wise."""

import torch

from tests.support.models import Task


class Lamb(torch.optim.Adam):
    """Scales each tensor's step of Adam by that tensor's own norm."""

    def __init__(self, weights):
        super().__init__(weights, lr=0.01, eps=1e-3)

    def step(self, closure=None):
        loss = closure() if closure else None
        weights = [weight for group in self.param_groups for weight in group["params"] if weight.grad is not None]
        before = [weight.detach().clone() for weight in weights]
        super().step()
        for weight, old in zip(weights, before, strict=True):
            change = weight.data - old
            weight.data = old + 0.01 * (old.norm() + 0.1) * change / change.norm()
        return loss


class Normalizing(torch.optim.SGD):
    """Divides by the norm of all gradients together."""

    def step(self, closure=None):
        loss = closure() if closure else None
        gradients = [weight.grad for weight in self.param_groups[0]["params"]]
        norm = torch.nn.utils.get_total_norm(gradients)
        for gradient in gradients:
            gradient.mul_(50 / norm)
        super().step()
        return loss


class MuonWithAdamW(Task):
    def __init__(self, net):
        super().__init__(net)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch, batch_idx))
        for optimizer in self.optimizers():
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        matrices = [weight for weight in self.net.blocks.parameters() if weight.ndim == 2]
        rest = [weight for weight in self.parameters() if weight not in set(matrices)]
        # Muon's 16 bits would magnify the rounding in which fused Adam differs.
        return torch.optim.Muon(matrices, 0.01), torch.optim.AdamW(rest, 0.01, eps=1e-3, foreach=False)
