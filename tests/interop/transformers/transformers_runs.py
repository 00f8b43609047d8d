"""A Transformers script as users write it, with the ways in which it can be stopped."""

import os
import random
import signal

import datasets
import peft
import torch
import transformers
from transformers import EarlyStoppingCallback, GPT2Config, GPT2LMHeadModel, TrainerCallback

from confser.interop.transformers import Trainer, exact
from tests.interop.forking import die
from tests.interop.lightning.lightning_runs import digest


class Tokens(torch.utils.data.Dataset):
    def __init__(self, count, is_noisy):
        self.tokens = torch.randint(30, (count, 6), generator=torch.Generator().manual_seed(count))
        self.is_noisy = is_noisy

    def __len__(self):
        return len(self.tokens)

    def __getitem__(self, index):
        tokens = self.tokens[index].clone()
        if self.is_noisy:
            tokens[random.randrange(6)] = torch.randint(30, ())
        return {"input_ids": tokens, "labels": tokens}


def stream(count):
    rows = Tokens(count, False).tokens.tolist()
    table = datasets.Dataset.from_dict({"input_ids": rows, "labels": rows})
    return table.to_iterable_dataset(num_shards=2).shuffle(seed=0, buffer_size=6)


class Stopper(TrainerCallback):
    def __init__(self, at, how):
        self.at, self.how, self.hooks, self.steps = at, how, 0, 0

    def tick(self, args, *others, **options):
        self.hooks += 1
        if self.hooks == self.at and args.process_index == args.world_size - 1:
            die() if self.how == "kill" else os.killpg(0, signal.SIGTERM)

    on_step_end = on_save = on_epoch_end = on_train_end = tick

    def on_step_begin(self, *args, **options):
        self.steps += 1

    def on_epoch_begin(self, *args, **options):
        random.random()


class OwnLoader(transformers.Seq2SeqTrainer):
    def get_train_dataloader(self):
        return self.accelerator.prepare(torch.utils.data.DataLoader(self.train_dataset, 4, shuffle=True))


def new_model(lora=False):
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 8, "vocab_size": 30}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    config = peft.LoraConfig(r=2, lora_dropout=0.2, fan_in_fan_out=True, task_type="CAUSAL_LM")
    return peft.get_peft_model(model, config) if lora else model


def train(
    root,
    at=None,
    how="kill",
    *,
    data="noisy",
    count=20,
    lora=False,
    patience=None,
    kind="ours",
    resume=True,
    dies_in=None,
    **options,
):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    transformers.set_seed(0)
    usual = {
        "num_train_epochs": 2,
        "per_device_train_batch_size": 4,
        "learning_rate": 0.02,
        "warmup_steps": 2,
    }
    usual |= {"save_steps": 1, "logging_steps": 3, "eval_strategy": "epoch", "save_total_limit": 2}
    usual |= {"ddp_backend": "gloo"} if "RANK" in os.environ else {}
    arguments = (
        transformers.Seq2SeqTrainingArguments if kind == "subclass" else transformers.TrainingArguments
    )
    args = arguments(
        str(root),
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        dataloader_pin_memory=False,
        **usual | options,
    )
    stopper = Stopper(at, how)
    cls = {"ours": Trainer, "stock": transformers.Trainer, "subclass": exact(OwnLoader)}[kind]
    trainer = cls(
        new_model(lora),
        args,
        train_dataset=stream(count) if data == "stream" else Tokens(count, data == "noisy"),
        eval_dataset=Tokens(8, data == "noisy"),
        callbacks=[stopper, *([EarlyStoppingCallback(patience, 1.0)] if patience else [])],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    if dies_in:
        step, method = dies_in
        usual_way = getattr(trainer, method)
        setattr(trainer, method, lambda *a: die() if trainer.state.global_step == step else usual_way(*a))
    trainer.train(resume_from_checkpoint=resume)
    timed = ("runtime", "per_second")
    history = [{k: v for k, v in line.items() if not k.endswith(timed)} for line in trainer.state.log_history]
    return {
        "result": {
            "weights": digest(trainer.model.state_dict()),
            "logged": history,
            "best": (os.path.basename(trainer.state.best_model_checkpoint or ""), trainer.state.best_metric),
            "step": trainer.state.global_step,
        },
        "hooks": stopper.hooks,
        "steps": stopper.steps,
    }
