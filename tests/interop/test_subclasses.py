"""The models and optimizers that a trainer's subclass holds are part of the run."""

import pytest

import confser as cs

L = pytest.importorskip("lightning")
transformers = pytest.importorskip("transformers")
pytest.importorskip("peft")

import torch
from torch import nn

from confser.interop import lightning
from confser.interop.torch import subclasses
from confser.interop.transformers import Trainer
from tests.interop.forking import KILLED, alone, die, on_ranks


class Critics:
    """A second model with its optimizer and schedule, a loose parameter, and a teacher that never learns."""

    def equip(self, teacher, is_lazy=False):
        self.critics = {"a": [nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))], "turns": 0}
        self.pair = (nn.Identity(), [], 0)
        self.scale, self.teacher = nn.Parameter(torch.ones(())), nn.Linear(2, 64)
        nn.init.constant_(self.teacher.weight, teacher)
        self.teacher.temperature = 8
        self.second = torch.optim.Adam([*self.critics["a"][0].parameters(), self.scale], 0.1)
        self.decay, self.calls = torch.optim.lr_scheduler.ExponentialLR(self.second, 0.9), 0
        self.is_lazy = is_lazy
        subclasses._ALWAYS_SAVED_BYTES = 256  # In a process of its own.

    def judged(self, x, y, at):
        if self.calls == at:
            die()
        if self.is_lazy and not self.calls:
            self.late = nn.Linear(1, 1)
        self.calls += 1
        self.teacher.temperature -= 1
        self.critics["turns"] += 1
        self.pair[1].append(self.calls)
        self.pair = (*self.pair[:2], self.pair[2] + 2)
        self.second.zero_grad()
        (self.scale * self.critics["a"][0](x) - self.teacher(x)[:, :2].detach()).square().mean().backward()
        self.second.step()
        self.decay.step()
        return (y - self.scale.detach() * self.critics["a"][0](x).detach()).square().mean()

    def result(self, model):
        parts = model, self.critics["a"][0]
        beside = self.critics["turns"], type(self.pair[0]), self.pair[1:]
        assert beside == (6, nn.Identity, ([1, 2, 3, 4, 5, 6], 12))
        assert self.teacher.temperature == 2
        return [each.tolist() for part in parts for each in part.state_dict().values()], self.calls


def rows():
    return [{"input": each} for each in torch.randn(24, 2, generator=torch.Generator().manual_seed(0))]


def train(root, at=None, teacher=1, is_lazy=False, gains=False):
    class Own(Critics, Trainer):
        def compute_loss(self, model, inputs, *others, **options):
            return self.judged(inputs["input"], model(inputs["input"]), at)

    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "dataloader_pin_memory": False}
    args = transformers.TrainingArguments(
        str(root), max_steps=6, per_device_train_batch_size=4, save_steps=2, **quiet
    )
    trainer = Own(nn.Linear(2, 2), args, train_dataset=rows())
    trainer.student = trainer.model
    trainer.equip(teacher, is_lazy)
    if gains:
        trainer.critics["b"] = nn.Identity()
    trainer.train(resume_from_checkpoint=True)
    if gains:
        return type(trainer.critics["b"])
    return trainer.result(trainer.model)


class Student(L.LightningModule):
    def __init__(self, at):
        super().__init__()
        self.linear, self.stop = nn.Linear(2, 2), lambda: at

    def training_step(self, batch):
        return self.trainer.judged(batch["input"], self.linear(batch["input"]), self.stop())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(root, at=None, teacher=1, is_lazy=False):
    class Own(Critics, lightning.Trainer):
        pass

    torch.manual_seed(0)
    saves = L.pytorch.callbacks.ModelCheckpoint(root, every_n_train_steps=2, save_last=True)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer, model = Own(max_steps=6, callbacks=[saves], accelerator="cpu", **quiet), Student(at)
    trainer.equip(teacher, is_lazy)
    trainer.fit(model, torch.utils.data.DataLoader(rows(), 4), ckpt_path="last")
    assert trainer._exact._subclass._own().keys() - {"late", "_names_of_lightning"} == set(OWN)
    return trainer.result(model)


OWN = "critics", "pair", "scale", "teacher", "second", "decay", "calls", "is_lazy"


@pytest.mark.parametrize("run", [train, fit])
def test_they_resume_exactly_and_a_large_teacher_is_only_checked(tmp_path, run):
    assert alone(run, tmp_path / "b", 3) == KILLED
    with pytest.raises(cs.CheckpointMismatchError, match=r"'teacher' was not saved.*build it as the run did"):
        alone(run, tmp_path / "b", teacher=2)
    assert alone(run, tmp_path / "b") == alone(run, tmp_path / "a")


def test_one_that_the_run_made_must_be_there_to_be_filled(tmp_path):
    assert alone(train, tmp_path, 3, is_lazy=True) == KILLED
    with pytest.raises(cs.CheckpointMismatchError, match="'late' is missing; make it in __init__"):
        alone(train, tmp_path, is_lazy=True)


def test_one_that_the_script_has_gained_stays(tmp_path):
    assert alone(train, tmp_path, 3) == KILLED
    assert alone(train, tmp_path, gains=True) is nn.Identity


@pytest.mark.stress
def test_each_rank_gets_its_own_back(tmp_path):
    assert on_ranks(2, train, tmp_path / "b", 3)[0] == KILLED
    resumed = on_ranks(2, train, tmp_path / "b")
    assert resumed == on_ranks(2, train, tmp_path / "a") and resumed[0] != resumed[1]
