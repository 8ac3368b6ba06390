import copy
import ctypes
import itertools
import pickle
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.loss.eager import BATCH, LENGTH, VOCABULARY, Model, assert_chunked, chunked_loss_of, compare, flat
from tests.support.device import DEVICE

pytestmark = [
    pytest.mark.usefixtures("_new_tensors_on_the_device"),
    pytest.mark.filterwarnings("ignore::lightning_memopt.errors.MemOptWarning"),
]


@pytest.mark.parametrize(
    ("reduction", "smoothing", "weighted"), list(itertools.product(["mean", "sum", "none"], [0.0, 0.1], [False, True]))
)
def test_every_setting_of_cross_entropy(reduction, smoothing, weighted):
    weight = torch.rand(VOCABULARY) if weighted else None
    assert_chunked(lambda z, y: flat(z, y, reduction=reduction, label_smoothing=smoothing, weight=weight))


SPELLINGS = {
    "module": lambda z, y: nn.CrossEntropyLoss(ignore_index=7)(z.flatten(0, 1), y.masked_fill(y < 0, 7).flatten()),
    "shifted": lambda z, y: flat(z[..., :-1, :].contiguous(), y[:, 1:].contiguous()),
    "reshaped": lambda z, y: F.cross_entropy(z[:, 1::2].reshape(-1, z.size(-1)), y[:, 1::2].flatten()),
    "transposed": lambda z, y: F.cross_entropy(z.transpose(1, 2), y, reduction="none"),
    "permuted": lambda z, y: F.cross_entropy(z.permute(1, 2, 0), y.T),
    "one sequence": lambda z, y: F.cross_entropy(z[1], y[1]),
    "cast": lambda z, y: flat(z.double(), y),
    "temperature": lambda z, y: flat(z / 0.7 * 2, y),
    "offset": lambda z, y: flat((z + torch.linspace(0, 3, VOCABULARY)[None]) * 0.5, y),
    "keywords": lambda z, y: F.cross_entropy(input=z.to(DEVICE).mT, target=y),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_views_casts_and_scalings_are_followed(spelling):
    assert_chunked(SPELLINGS[spelling])


@pytest.mark.parametrize(
    ("bias", "tied", "frozen"), [(False, True, None), (True, False, "head"), (True, False, "embed")]
)
def test_tied_and_frozen_weights(bias, tied, frozen):
    model = Model(bias, tied)
    if frozen:
        getattr(model, frozen).requires_grad_(False)
    assert_chunked(flat, model=model)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(dtype):
    def scaled(loss):
        (loss * 1024).backward()

    assert_chunked(flat, context=lambda: torch.autocast(DEVICE, dtype), backward=scaled, tolerance=1e-2)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_evaluation(context):
    assert_chunked(lambda z, y: SPELLINGS["shifted"](z.float(), y), context=context)


def test_a_second_backward():
    assert_chunked(flat, backward=lambda loss: (loss.backward(retain_graph=True), loss.backward()))


def test_every_target_ignored():
    assert compare(lambda z, y: flat(z, torch.full_like(y, -100)))[0] == (True, None)


CHOICES = {
    "argmax": lambda z: z[:, :-1].argmax(-1),
    "classes first": lambda z: (z.permute(2, 0, 1) * -2).argmin(0, keepdim=True)[0],
    "max": lambda z: sum(z.detach().max(2)),
    "topk": lambda z: sum(z.detach().mT.topk(3, 1)).sum(1),
}


@pytest.mark.parametrize("choice", CHOICES)
def test_the_likeliest_classes_are_found_in_chunks(choice):
    assert_chunked(lambda z, y: flat(z, y) + CHOICES[choice](z))


def written_once_whole(z, y):
    before, view = z.clone(), z[:, :5]
    torch.from_dlpack(z.detach())[:, :, 7] = 1
    z.mul_(2)
    return flat(before, y) + flat(z, y) + view.sum() * 1e-4


READS = {
    "likeliest token": lambda z, y: flat(z, y) + z.argmax(1).float().mean(),
    "checkpointed loss": lambda z, y: checkpoint(flat, z, y, use_reentrant=False),
    "a product": lambda z, y: z.softmax(-1) @ torch.linspace(0, 1, VOCABULARY)[:, None],
    "a running sum over the tokens": lambda z, y: flat(z.cumsum(1), y),
    "all in one row": lambda z, y: z.flatten().topk(3).values,
    "written": written_once_whole,
    "numpy": lambda z, y: (
        flat(z, y) + float(z.detach().numpy(force=True)[1, 2, 3]) + z[0, 0].tolist()[5] + len(repr(z[0, 0, :0])) // 99
    ),
    "copies": lambda z, y: flat(z, y) + copy.deepcopy(z.detach()).max() + pickle.loads(pickle.dumps(z.detach())).min(),
}


@pytest.mark.parametrize("use", READS)
def test_code_that_reads_the_logits_gets_their_values_and_gradients(use):
    (_, reason), _ = compare(READS[use])
    assert reason.startswith("the logits of head were whole, as `")


def at(address, logits):
    return torch.frombuffer((ctypes.c_float * logits.numel()).from_address(address), dtype=torch.float32).clone()


def natively(tensor):
    """Takes the memory in C++, as an extension does, where a subclass is not asked."""
    return torch.from_dlpack(torch.utils.dlpack.to_dlpack(tensor))


ADDRESSES = {
    "data_ptr": lambda z: z.data_ptr(),
    "const_data_ptr": lambda z: getattr(z, "const_data_ptr", z.data_ptr)(),
    "storage": lambda z: z.storage().data_ptr(),
    "untyped_storage": lambda z: z.untyped_storage().data_ptr(),
    "shared": lambda z: (z.share_memory_(), natively(z).data_ptr())[1],
}


@pytest.mark.cpu
@pytest.mark.filterwarnings("ignore:TypedStorage")
@pytest.mark.parametrize("address", ADDRESSES)
def test_an_address_leads_to_the_values(address):
    compare(lambda z, y: flat(z, y) + at(ADDRESSES[address](z), z).square().mean())


@pytest.mark.cuda
def test_the_cuda_array_interface_leads_to_the_values():
    def step(z, y):
        address, _ = (values := z.detach()).__cuda_array_interface__["data"]
        assert address == natively(values).data_ptr()
        return flat(z, y) + natively(values).square().mean()

    compare(step)


def test_native_code_gets_the_values_once_they_exist_and_else_an_error_that_names_the_option():
    with pytest.raises(RuntimeError, match="chunked_loss=False"):
        compare(lambda z, y: natively(z.detach()).sum())

    def through_an_earlier_view(z, y):
        view = z.detach()[1:]
        z.data_ptr()
        return flat(z, y) + natively(view).square().mean()

    compare(through_an_earlier_view)


def test_detached_logits_give_no_gradient():
    assert compare(lambda z, y: flat(z, y) + flat(z.detach(), y.flip(0)))[0] == (True, None)


def test_a_second_derivative():
    model = Model()

    def penalty(loss):
        sum(grad.square().sum() for grad in torch.autograd.grad(loss, model.parameters(), create_graph=True)).backward()

    assert "second derivative" in compare(flat, model=model, backward=penalty)[0][1]


def test_within_a_function_transform():
    class Mapped(Model):
        def forward(self, tokens):
            return torch.vmap(super().forward)(tokens)

    assert "transformed" in compare(flat, model=Mapped())[0][1]


def test_a_head_under_the_users_checkpoint():
    class Checkpointed(Model):
        def forward(self, tokens):
            return checkpoint(super().forward, tokens, use_reentrant=False)

    assert "torch.utils.checkpoint" in compare(flat, model=Checkpointed())[0][1]


@pytest.mark.parametrize(
    ("step", "error"),
    [
        (lambda z, y: flat(z, y + VOCABULARY), "out of bounds"),
        (lambda z, y: flat(z, y - 1), "out of bounds"),
        (lambda z, y: flat(z, y[:2]), "batch_size"),
        (lambda z, y: flat(z[:, 1:], y[:, 1:]), "view"),
    ],
)
def test_mistakes_still_raise(step, error):
    model, labels = Model(), torch.zeros(BATCH, LENGTH, dtype=torch.long)
    chunked = chunked_loss_of(model)
    with (
        chunked.installed(),
        chunked.step(training=True),
        pytest.raises((IndexError, RuntimeError, ValueError), match=error),
    ):
        step(model(labels), labels)


def through_raw_memory(weight):
    """Returns a tensor on the same bytes that PyTorch does not connect with it, as an extension's or NumPy's are."""
    return torch.from_dlpack(weight.detach())


WRITES = {
    "in place": lambda head, alias: head.weight.detach().mul_(2),
    "data": lambda head, alias: head.weight.data.lerp_(head.weight.data.flip(0), 0.5),
    "one element": lambda head, alias: head.weight.data[4097, 3:4].add_(30),
    "foreach": lambda head, alias: torch._foreach_mul_([head.weight.data, head.bias.data], 2),
    "raw memory": lambda head, alias: alias[1:500].mul_(8),
    "replaced": lambda head, alias: setattr(head.weight, "data", head.weight.data * 2),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("when", ["before the loss", "before the backward pass"])
@pytest.mark.parametrize("head", ["teacher", "trained", "frozen", "autocast"])
def test_logits_keep_the_values_of_their_call_whatever_is_written_to_the_head(head, when, write):
    def run(is_chunked):
        torch.manual_seed(0)
        student, teacher = models = nn.ModuleList([Model(), Model()])
        written = (teacher if head == "teacher" else student).head.requires_grad_(head in ("trained", "autocast"))
        alias, chunked = through_raw_memory(written.weight), chunked_loss_of(models)
        labels = torch.randint(VOCABULARY, (BATCH, LENGTH))
        with chunked.installed(), chunked.step(training=True) if is_chunked else nullcontext():
            with torch.autocast(DEVICE, torch.bfloat16, enabled=head == "autocast"):
                with torch.no_grad():
                    target = teacher(labels) if head == "teacher" else None
                logits = student(labels)
                if when == "before the loss":
                    WRITES[write](written, alias)
                loss = flat(logits, labels) if target is None else F.cross_entropy(logits.mT, target.softmax(-1).mT)
            del logits, target
        if when == "before the backward pass":
            WRITES[write](written, alias)
        assert chunked.outcome()[0] == is_chunked
        if write == "in place" and head in ("trained", "frozen"):
            with pytest.raises(RuntimeError, match="inplace operation"):
                loss.backward()
            return loss
        loss.backward()
        return loss, [weight.grad for weight in student.parameters()]

    torch.testing.assert_close(
        run(True), run(False), rtol=0.02 if head == "autocast" else 1e-5, atol=2e-4 if head == "autocast" else 1e-6
    )
