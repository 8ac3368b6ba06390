"""Runs of Hugging Face's Trainer and of Accelerate, and a LightningModule that can carry them on."""

import lightning as L
import torch

ROWS = torch.randint(3, 50, (12, 8), generator=torch.Generator().manual_seed(1))
SAVED, STEPS, RATE, DECAY, EPSILON = 3, 6, 0.02, 0.3, 1e-4


def llama(seed=0, layers=2):
    """It has tied weights, and many of the same shape."""
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(seed)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": layers, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=50, tie_word_embeddings=True, **sizes))


def gpt2(seed=0):
    """Its first block is frozen, and only their class tells its norms."""
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(seed)
    calm = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop", "bos_token_id", "eos_token_id"], 0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_positions=8, n_embd=8, n_layer=2, n_head=2, **calm))
    model.loss_type = "ForCausalLM"  # else the Trainer also counts the first token, which has no loss
    model.transformer.h[0].requires_grad_(False)
    return model


def lora(seed=0):
    """The seed changes the adapters alone."""
    from peft import LoraConfig, get_peft_model

    base = llama()
    torch.manual_seed(seed)
    return get_peft_model(base, LoraConfig(r=2, target_modules=["q_proj", "v_proj"], modules_to_save=["norm"]))


def train_with_trainer(model, folder="out", **settings):
    """Saves `checkpoint-3` on the way, and returns the weights at the end."""
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        folder,
        max_steps=STEPS,
        save_steps=SAVED,
        per_device_train_batch_size=2,
        learning_rate=RATE,
        weight_decay=DECAY,
        adam_epsilon=EPSILON,
        warmup_steps=2,
        train_sampling_strategy="sequential",
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
        **settings,
    )
    Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in ROWS]).train()
    return model.state_dict()


def batches(start=0):
    return [{"input_ids": rows, "labels": rows} for rows in ROWS[2 * start :].split(2)]


def groups_of_trainer(model):
    from transformers import Trainer

    decayed = Trainer.get_decay_parameter_names(None, model)
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    return [
        {"params": [weight for name, weight in trained.items() if name in decayed], "weight_decay": DECAY},
        {"params": [weight for name, weight in trained.items() if name not in decayed], "weight_decay": 0.0},
    ]


def optimizer_and_schedule(groups, processes=1):
    from transformers import get_linear_schedule_with_warmup

    optimizer = torch.optim.AdamW(groups, RATE, eps=EPSILON)
    return optimizer, get_linear_schedule_with_warmup(optimizer, 2 * processes, STEPS * processes)


def train_with_accelerate(model, groups, folder="state", **saving):
    """Saves at step 3 on the way, and returns the weights at the end."""
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)  # of an earlier test
    accelerator = Accelerator(cpu=True)
    rank, size = accelerator.process_index, accelerator.num_processes
    prepared, optimizer, schedule = accelerator.prepare(model, *optimizer_and_schedule(groups(model), size))
    for step, batch in enumerate(batches(), 1):
        accelerator.backward(prepared(**{key: rows[rank::size] for key, rows in batch.items()}).loss)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step == SAVED:
            accelerator.save_state(folder, **saving)
    AcceleratorState._reset_state(reset_partial_state=True)
    return model.state_dict()


class Tuning(L.LightningModule):
    def __init__(self, model, groups=groups_of_trainer):
        super().__init__()
        self.model, self.groups = model, groups

    def training_step(self, batch):
        return self.model(**batch).loss

    def configure_optimizers(self):
        optimizer, schedule = optimizer_and_schedule(self.groups(self.model))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}
