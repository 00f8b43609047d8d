"""What exactness costs: a pass over `ResumableLoader`, and an epoch under each trainer."""

import logging
import random
import tempfile
import warnings

import lightning as L
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import confser.interop.lightning
import confser.interop.transformers
from confser.interop.torch import ResumableLoader
from tests.benchmarks.harness import race, report


class Images:
    """A random crop and flip to 224 by 224, and normalization."""

    def __init__(self):
        self.pixels = torch.randint(256, (16, 3, 256, 256), dtype=torch.uint8)

    def __len__(self):
        return 512

    def __getitem__(self, index):
        top, left = random.randrange(32), random.randrange(32)
        image = self.pixels[index % 16, :, top : top + 224, left : left + 224]
        return ((image.flip(2) if random.random() < 0.5 else image) / 255 - 0.45) / 0.22, index % 10


class Rows(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return (self.rows[index] for index in range(len(self.rows)))


def loaders():
    rows = TensorDataset(torch.randn(16384, 20), torch.randint(10, (16384,)))
    for work, dataset, workers, target in [
        ("cheap samples", rows, 0, 0.8),
        ("cheap samples, 2 workers", rows, 2, 0.8),
        ("images", Images(), 0, 0.97),
        ("a stream of cheap samples", Rows(rows), 0, None),
    ]:
        bare = DataLoader(dataset, 64, not isinstance(dataset, Rows), num_workers=workers)
        passes = {"confser": ResumableLoader(bare), "DataLoader": bare}
        times = race({name: lambda each=each: sum(1 for _ in each) for name, each in passes.items()})
        report(f"A pass over {work}, in batches of 64", times, {"DataLoader": target})


def new_model():
    sizes = {"vocab_size": 1000, "n_positions": 64, "n_embd": 128, "n_layer": 2, "n_head": 4}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))


class Tuner(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = new_model()

    def training_step(self, batch):
        self.log("loss", loss := self.model(**batch).loss, on_epoch=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def lightning_epoch(cls, data):
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = cls(accelerator="cpu", max_epochs=1, callbacks=[ModelCheckpoint(folder)], **quiet)
        trainer.fit(Tuner(), DataLoader(data, 8, shuffle=True))


def transformers_epoch(cls, data):
    with tempfile.TemporaryDirectory() as folder:
        options = {"num_train_epochs": 1, "save_strategy": "epoch", "use_cpu": True, "disable_tqdm": True}
        trainer = cls(new_model(), transformers.TrainingArguments(folder, **options), train_dataset=data)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()


def trainers():
    data = [{"input_ids": row, "labels": row} for row in torch.randint(1000, (480, 64))]
    for peer, epoch, ours, theirs in [
        ("Lightning", lightning_epoch, confser.interop.lightning.Trainer, L.Trainer),
        ("Transformers", transformers_epoch, confser.interop.transformers.Trainer, transformers.Trainer),
    ]:
        classes = {"confser": ours, peer: theirs}
        times = race({name: lambda c=cls, run=epoch: run(c, data) for name, cls in classes.items()}, rounds=5)
        report("An epoch of 60 steps of a 2-layer GPT-2, and its checkpoint", times, {peer: 0.97})


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    loaders()
    trainers()
