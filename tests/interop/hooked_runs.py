"""Scripts whose hooks change the data, the trainer or the weights as the run goes on."""

import logging
import os
import random

import lightning as L
import torch
import transformers
from lightning.pytorch.callbacks import BackboneFinetuning, ModelCheckpoint
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch.utils.data import DataLoader, Dataset, Subset, WeightedRandomSampler

from confser.interop import lightning as exact_lightning
from confser.interop.transformers import exact
from tests.interop.forking import die
from tests.interop.lightning.lightning_runs import digest
from tests.interop.transformers.transformers_runs import new_model


class Shift:
    def __init__(self, by):
        self.by = by

    def __call__(self, row):
        return row + self.by


class Rows(Dataset):
    def __init__(self):
        self.rows = torch.randint(30, (16, 6), generator=torch.Generator().manual_seed(0))
        self.order, self.level, self.transform = list(range(16)), 0, Shift(0)

    def __len__(self):
        return 16

    def __getitem__(self, index):
        row = (self.transform(self.rows[self.order[index]]) + self.level) % 30
        return {"input_ids": row, "labels": row}


def change(data, how, epoch):
    if how == "values":
        data.level += 1
        data.transform.by += 2
        random.shuffle(data.order)
    elif how == "a transform" or (how == "one transform" and epoch == 1):
        data.transform = Shift(random.randrange(1, 30))


class Hooked(L.LightningModule):
    def __init__(self, hooks, loading):
        super().__init__()
        self.backbone, self.head = torch.nn.Linear(6, 4), torch.nn.Linear(4, 1)
        self.hooks, self.loading, self.data, self.validation = hooks, loading, Rows(), Rows()

    def train_dataloader(self):
        if self.hooks.get("build"):
            chosen = torch.randperm(16)[: 12 + self.current_epoch].tolist()
            return DataLoader(Subset(self.data, chosen), batch_size=3, shuffle=True)
        self.sampler = WeightedRandomSampler([1.0] * 16, 16)
        return DataLoader(self.data, batch_size=4, sampler=self.sampler, **self.loading)

    def val_dataloader(self):
        return DataLoader(self.validation, batch_size=8)

    def training_step(self, batch):
        return self.head(self.backbone(batch["labels"] / 30)).sub(1).square().mean()

    def validation_step(self, batch):
        self.log("val", self.training_step(batch))

    def on_train_epoch_start(self):
        for data in self.data, self.validation:
            change(data, self.hooks.get("start"), self.current_epoch)

    def on_validation_epoch_end(self):
        if self.hooks.get("validated") and not self.trainer.sanity_checking:
            self.sampler.weights[self.current_epoch] += 9

    def on_train_epoch_end(self):
        change(self.data, self.hooks.get("end"), self.current_epoch)

    def configure_optimizers(self):
        return torch.optim.AdamW([each for each in self.parameters() if each.requires_grad], 0.05)


class Saver(L.Callback):
    def __init__(self, path, at):
        self.path, self.at = path, at

    def on_train_batch_end(self, trainer, *args):
        if self.path:
            trainer.save_checkpoint(self.path)
        if trainer.global_step == self.at:
            die()


def fit(
    root,
    at=None,
    *,
    reload=0,
    persistent=False,
    unfreezes=False,
    own=None,
    accepts=False,
    skips=False,
    **hooks,
):
    """With `own`, it saves by itself to that one file, and is killed just after that."""
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    L.seed_everything(0, verbose=False)
    callbacks = [Saver(own, at), *([] if own else [ModelCheckpoint(root, every_n_train_steps=1)])]
    trainer = exact_lightning.Trainer(
        accelerator="cpu",
        plugins=[LightningEnvironment()],
        callbacks=callbacks + [BackboneFinetuning(1)] * unfreezes,
        max_epochs=3,
        reload_dataloaders_every_n_epochs=reload,
        logger=False,
        enable_checkpointing=not own,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.accept_inexact, trainer.ignore_data_skip = accepts, skips
    model = Hooked(hooks, {"num_workers": int(persistent), "persistent_workers": persistent})
    trainer.fit(model, ckpt_path="last" if not own else own if os.path.exists(own) else None)
    return {"result": (digest(model.state_dict()), float(trainer.callback_metrics["val"]))}


class Annealing(transformers.Trainer):
    scale = 1.0

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.sums = {"loss": []}

    def compute_loss(self, *args, **options):
        self.scale *= 0.9
        loss = super().compute_loss(*args, **options)
        self.sums["loss"].append(loss.item())
        return loss * self.scale


def train(root, at=None, *, start=None, end=None, shrinks=False, stops=None, anneals=False, skips=False):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    transformers.set_seed(0)
    data = Rows()

    class Hooks(transformers.TrainerCallback):
        def on_epoch_begin(self, args, state, control, model, **others):
            if start == "by epoch":
                data.transform = Shift(int(state.epoch or 0))
            change(data, start, int(state.epoch or 0))
            for each in model.parameters() if shrinks else ():
                each.data *= 0.9

        def on_step_begin(self, args, state, *others, **options):
            if state.global_step == at:
                die()

        def on_step_end(self, args, state, control, **others):
            control.should_epoch_stop = state.global_step == stops

        def on_epoch_end(self, args, state, *others, **options):
            change(data, end, int(state.epoch))

    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "dataloader_pin_memory": False}
    args = transformers.TrainingArguments(
        str(root),
        num_train_epochs=2,
        per_device_train_batch_size=4,
        learning_rate=0.02,
        save_steps=2,
        ignore_data_skip=skips,
        **quiet,
    )
    cls = exact(Annealing if anneals else transformers.Trainer)
    trainer = cls(new_model(), args, train_dataset=data, callbacks=[Hooks()])
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(resume_from_checkpoint=True)
    return {"result": (digest(trainer.model.state_dict()), getattr(trainer, "sums", None))}
