"""Checks the emulator itself: `python selftest.py`, with the emulator on PYTHONPATH. The CPU is the oracle."""

import copy
import tempfile

import cuda_emulator
import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layers = kind(16, 16, 2, batch_first=True)

    def forward(self, x):
        return self.layers(x)[0]


MODELS = {
    "transformer": lambda: nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True),
    "convolution": lambda: nn.Sequential(
        nn.Conv1d(8, 8, 3), nn.BatchNorm1d(8), nn.MaxPool1d(2), nn.Conv1d(8, 8, 3, groups=8), nn.GroupNorm(2, 8)
    ),
    "rms": lambda: nn.Sequential(nn.Linear(16, 16), nn.RMSNorm(16), nn.SiLU()),
    "lstm": lambda: Recurrent(nn.LSTM),
    "gru": lambda: Recurrent(nn.GRU),
}


def train(model, device, rank=0, ranks=1, **options):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, **options)
    for batch in torch.randn(3, 4, 8, 16, generator=torch.Generator().manual_seed(0)):
        model(batch.chunk(ranks)[rank].to(device)).sin().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return {
        name: value.full_tensor() if hasattr(value, "full_tensor") else value
        for name, value in model.state_dict().items()
    }


@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize("name", MODELS)
def test_training_equals_the_cpu(name, fused):
    model = MODELS[name]()
    assert_close(
        train(copy.deepcopy(model).cuda(), "cuda", fused=fused),
        train(model, "cpu"),
        check_device=False,
        atol=1e-4,
        rtol=1e-4,
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_mixed_precision(dtype):
    model, x = MODELS["transformer"]().cuda(), torch.randn(4, 8, 16, device="cuda")
    expected = torch.autograd.grad(model(x).softmax(-1)[..., 0].sum(), model.self_attn.in_proj_weight)
    with torch.autocast("cuda", dtype):
        loss = model(x).to(dtype).softmax(-1)[..., 0].sum()
    assert_close(torch.autograd.grad(loss, model.self_attn.in_proj_weight), expected, atol=0.02, rtol=0.05)


def test_dropout_follows_the_cuda_generator():
    model, x = (
        nn.TransformerEncoderLayer(16, 2, 32, 0.5).cuda(),
        torch.randn(4, 8, 16, device="cuda", requires_grad=True),
    )
    state, on_host = torch.cuda.get_rng_state(), torch.get_rng_state()
    expected = torch.autograd.grad(model(x).sin().sum(), x)
    assert not torch.equal(torch.autograd.grad(model(x).sin().sum(), x)[0], expected[0])
    torch.cuda.set_rng_state(state)
    assert_close(torch.autograd.grad(checkpoint(model, x, use_reentrant=False).sin().sum(), x), expected)
    assert torch.equal(torch.get_rng_state(), on_host)


def test_mixing_devices_raises():
    x = torch.ones(2, device="cuda")
    assert (x + torch.tensor(1.0))[torch.tensor([0])].item() == 2
    for other in ("cpu", "cuda:1"):
        with pytest.raises(RuntimeError, match="same device"):
            x + torch.ones(2, device=other)


def test_the_allocator_runs_out():
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(torch.cuda.mem_get_info()[1], dtype=torch.uint8, device="cuda")


def test_a_copy_to_the_host_lands_only_when_it_is_waited_for():
    target, side = torch.zeros(4).pin_memory(), torch.cuda.Stream()
    with torch.cuda.stream(side):
        target.copy_(torch.ones(4, device="cuda"), non_blocking=True)
    torch.cuda.current_stream().synchronize()
    assert target.sum() == 0
    torch.cuda.current_stream().wait_stream(side)
    assert target.to("cuda", non_blocking=True).sum().item() == 4
    assert target.sum() == 4


def test_integer_histograms_and_the_ctc_loss():
    assert torch.histc(torch.tensor([0, 2, 2], device="cuda"), 3, 0, 2).tolist() == [1, 0, 2]
    arguments = torch.randn(6, 1, 4).log_softmax(-1), torch.tensor([[1, 2]]), torch.tensor([6]), torch.tensor([2])
    loss = nn.CTCLoss()
    assert_close(loss(*(each.cuda() for each in arguments)).cpu(), loss(*arguments))


def test_counters():
    x = torch.ones(4, device="cuda")
    before = cuda_emulator.counters()
    torch._foreach_add_([x, x.clone()], 1)
    x.nonzero().sum().item()
    assert (cuda_emulator.counters() - before)[:2] == (4, 2)


def on_rank(rank, store):
    torch.cuda.set_device(rank)
    dist.init_process_group("cpu:gloo,cuda:nccl", f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    model = MODELS["transformer"]()
    expected = train(copy.deepcopy(model), "cpu")
    ddp = nn.parallel.DistributedDataParallel(copy.deepcopy(model).cuda())
    train(ddp, "cuda", rank, 2)
    assert_close(ddp.module.state_dict(), expected, check_device=False, atol=1e-4, rtol=1e-4)
    for policy in (OffloadPolicy(), CPUOffloadPolicy()):
        sharded = fully_shard(copy.deepcopy(model), offload_policy=policy)
        assert_close(train(sharded, "cuda", rank, 2), expected, check_device=False, atol=1e-4, rtol=1e-4)
    model = MODELS["convolution"]()
    synced = nn.parallel.DistributedDataParallel(nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(model)).cuda())
    train(synced, "cuda", rank, 2)
    assert_close(synced.module.state_dict(), train(model, "cpu"), check_device=False, atol=1e-4, rtol=1e-4)
    received = torch.empty(2 + 2 * rank, device="cuda")
    dist.all_to_all_single(received, torch.arange(3.0, device="cuda") + 10 * rank, [1 + rank] * 2, [1, 2])
    assert received.tolist() == [[0, 10], [1, 2, 11, 12]][rank]
    with pytest.raises(dist.DistBackendError):
        dist.all_reduce(torch.ones(1 + rank, device="cuda"))


def test_nccl_under_ddp_and_fsdp2(monkeypatch):
    monkeypatch.setenv("CUDA_EMULATOR_NCCL_TIMEOUT", "10")  # one rank sits through it, after the mismatch
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(on_rank, (f"{folder}/store",), nprocs=2)


if __name__ == "__main__":
    raise SystemExit(pytest.main([__file__, "-q", "-p", "no:cacheprovider", "--tb=short"]))
