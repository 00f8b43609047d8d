"""A Lightning script as users write it, with the ways in which it can be stopped."""

import hashlib
import json
import logging
import os
import random
import signal
from pathlib import Path

import fsspec
import lightning as L
import numpy as np
import torch
import torchmetrics
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, StochasticWeightAveraging
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from confser.interop.lightning import Trainer
from tests.interop.forking import die


def digest(tensors):
    whole = (each.full_tensor() if hasattr(each, "full_tensor") else each for each in tensors.values())
    return hashlib.sha256(b"".join(each.detach().float().numpy().tobytes() for each in whole)).hexdigest()


class Noisy:
    def __init__(self, count):
        self.x = torch.randn(count, 6, generator=torch.Generator().manual_seed(count))

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        noise = random.random() + np.random.rand() + torch.rand(6)  # noqa: NPY002
        return self.x[index] + 0.1 * noise, index % 3, index


class Stream(IterableDataset):
    def __init__(self, count):
        self.data = Noisy(count)

    def __iter__(self):
        worker = get_worker_info()
        order = list(range(len(self.data)))[
            slice(worker.id, None, worker.num_workers) if worker else slice(None)
        ]
        random.shuffle(order)
        return (self.data[index] for index in order)


class Lines(Logger):
    """Later lines replace earlier ones of the same step and names, as they do in a dashboard."""

    name, version = "lines", 0

    def __init__(self, path):
        super().__init__()
        self.path = path

    def log_hyperparams(self, *args, **options):
        pass

    def log_metrics(self, metrics, step=None):
        with open(self.path, "a") as file:
            print(json.dumps([step, metrics]), file=file)

    def read(self):
        lines = map(json.loads, Path(self.path).read_text().splitlines())
        return {(step, metrics.get("epoch"), *metrics): metrics for step, metrics in lines}


class Net(L.LightningModule):
    def __init__(self, width=8, shards=False, note=Path("a path")):
        super().__init__()
        self.save_hyperparameters(ignore="note")
        self.net = nn.Sequential(
            nn.Linear(6, width), nn.LayerNorm(width), nn.Dropout(0.3), nn.Linear(width, 3)
        )
        self.register_buffer("average", torch.zeros(3, width))
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.temperature, self.seen = 2.0, []

    def configure_model(self):
        if self.hparams.shards and self.device_mesh is not None:
            torch.distributed.fsdp.fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        x, y, index = batch if len(batch) == 3 else map(torch.cat, zip(*batch, strict=True))
        self.seen.append((self.current_epoch, index.tolist()))
        loss = nn.functional.cross_entropy(logits := self.net(x) / self.temperature, y)
        self.accuracy(logits, y)
        self.log("loss", loss, on_step=True, on_epoch=True, sync_dist=True)
        self.log("accuracy", self.accuracy, on_step=False, on_epoch=True)
        return loss

    def on_train_batch_end(self, *args):
        self.temperature *= 0.99
        if not self.hparams.shards:
            self.average.lerp_(self.net[3].weight.detach(), 0.1)

    def validation_step(self, batch):
        x, y, _ = batch
        loss = nn.functional.cross_entropy(self.net(x + 0.01 * torch.randn_like(x)), y)
        self.log("val", loss, sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.1)
        each_step = {"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.98), "interval": "step"}
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
        if any(isinstance(each, StochasticWeightAveraging) for each in self.trainer.callbacks):
            return [optimizer], [each_step["scheduler"]]  # It takes only one.
        return [optimizer], [each_step, {"scheduler": plateau, "monitor": "loss_epoch"}]


class Stopper(L.Callback):
    """Counts the hooks that it sees, and acts at one of them."""

    def __init__(self, at, how):
        self.at, self.how, self.hooks, self.batches = at, how, 0, 0

    def tick(self, trainer, *args, **options):
        self.hooks += not trainer.sanity_checking
        if self.hooks == self.at and trainer.global_rank == trainer.world_size - 1:
            self.at = None
            die() if self.how == "kill" else os.killpg(0, signal.SIGTERM)

    on_train_epoch_start = on_train_batch_end = on_validation_end = on_train_epoch_end = on_train_end = tick

    def on_train_batch_start(self, *args):
        self.batches += 1


class Bucket(DirFileSystem):
    """A URL scheme of the tests' own: `bucket://a/b` is the file `/a/b`, which only fsspec knows."""

    protocol = "bucket"

    def __init__(self):
        super().__init__("/", LocalFileSystem())


fsspec.register_implementation("bucket", Bucket, clobber=True)


class Uploads(ModelCheckpoint):
    def _save_checkpoint(self, trainer, filepath):
        super()._save_checkpoint(trainer, filepath)
        assert os.path.exists(filepath)


def callbacks_of(saves, folder):
    best = {"dirpath": folder, "monitor": "val"}
    return {
        "steps": lambda: [
            ModelCheckpoint(folder, every_n_train_steps=1, save_last=True),
            ModelCheckpoint(**best),
        ],
        "best": lambda: [ModelCheckpoint(**best, save_last=True, save_top_k=2)],
        "link": lambda: [ModelCheckpoint(folder, every_n_train_steps=2, save_last="link")],
        "subclass": lambda: [Uploads(folder, every_n_train_steps=2, save_last=True)],
        "weights": lambda: [
            ModelCheckpoint(**best, save_weights_only=True),
            ModelCheckpoint(folder, save_last=True, save_top_k=0, every_n_train_steps=1),
        ],
        "none": list,
    }[saves]()


def fit(
    root,
    at=None,
    how="kill",
    *,
    saves="steps",
    data="map",
    count=20,
    workers=0,
    persistent=False,
    patience=None,
    shards=None,
    averages=False,
    stock=False,
    url=None,
    seed=0,
    ckpt_path="last",
    **options,
):
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    L.seed_everything(seed, workers=True, verbose=False)
    Path(root).mkdir(exist_ok=True)
    loading = {"batch_size": 4, "num_workers": workers, "persistent_workers": persistent}
    train = {
        "map": lambda: DataLoader(Noisy(count), shuffle=True, **loading),
        "stream": lambda: DataLoader(Stream(count), **loading),
        "two": lambda: [DataLoader(Noisy(count), 4, True), DataLoader(Noisy(8), 4, True)],
        "two streams": lambda: [DataLoader(Stream(count), 4), DataLoader(Stream(8), 4)],
    }[data]()
    stopper, logger = Stopper(at, how), Lines(Path(root, f"log-{os.environ.get('RANK', 0)}"))
    callbacks = [stopper, *callbacks_of(saves, url or Path(root, "checkpoints"))]
    callbacks += [EarlyStopping("val", patience=patience, min_delta=1)] if patience else []
    callbacks += [StochasticWeightAveraging(0.01, swa_epoch_start=2)] if averages else []
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    if shards is not None:
        options["strategy"] = ModelParallelStrategy(ranks, 1, save_distributed_checkpoint=shards)
    options = {"max_epochs": 3, "strategy": "ddp" if ranks > 1 else "auto", "log_every_n_steps": 1} | options
    trainer = (L.Trainer if stock else Trainer)(
        accelerator="cpu",
        devices=ranks,
        plugins=[LightningEnvironment()] if ranks == 1 else None,  # Else it starts MPI, to ask for its size.
        default_root_dir=root,
        callbacks=callbacks,
        logger=logger,
        enable_checkpointing=saves != "none",
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    model = Net(shards=shards is not None)
    trainer.fit(model, train, DataLoader(Noisy(8), **loading), ckpt_path=ckpt_path)
    best = [each.best_model_path for each in trainer.checkpoint_callbacks if each.monitor]
    best = list(filter(None, best))
    weights = [] if shards else [Net.load_from_checkpoint(path, shards=False).state_dict() for path in best]
    return {
        "result": {
            "weights": digest(model.state_dict()),
            "logged": logger.read() if trainer.is_global_zero else None,
            "best": [
                (os.path.basename(path), digest(each)) for path, each in zip(best, weights, strict=False)
            ],
            "step": trainer.global_step,
            "seen": model.seen,
        },
        "hooks": stopper.hooks,
        "batches": stopper.batches,
    }
