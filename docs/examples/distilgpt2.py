"""Fine-tunes distilgpt2 under each trainer, unbroken and killed twice, and compares the final weights.

    python distilgpt2.py FOLDER [lightning | transformers]

It needs the extras `lightning` and `transformers`, downloads the model, and writes up to 5 GB.
"""

import multiprocessing
import os
import random
import shutil
import signal
import sys
from pathlib import Path
from pydoc_data.topics import topics

import lightning as L
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader

import confser.interop.lightning
import confser.interop.transformers

NAME = "distilbert/distilgpt2"
STEPS, SAVE_EVERY, KILLS = 10, 3, (4, 8)


class Crops(torch.utils.data.Dataset):
    """Random stretches of Python's own manual."""

    def __init__(self):
        tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
        pages = [text[:2000] for _, text in sorted(topics.items()) if len(text) > 2000][:16]
        self.pages = tokenizer(pages)["input_ids"]

    def __len__(self):
        return len(self.pages)

    def __getitem__(self, index):
        start = random.randrange(len(self.pages[index]) - 24)
        tokens = torch.tensor(self.pages[index][start : start + 24])
        return {"input_ids": tokens, "labels": tokens}


def die_at(step, wanted):
    if step == wanted:
        os.kill(os.getpid(), signal.SIGKILL)


def with_transformers(model, folder, exact, kill):
    class Kill(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **others):
            die_at(state.global_step, kill)

    args = transformers.TrainingArguments(
        str(folder),
        max_steps=STEPS,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        warmup_steps=2,
        save_steps=SAVE_EVERY,
        save_total_limit=1,
        use_cpu=True,
        disable_tqdm=True,
    )
    cls = confser.interop.transformers.Trainer if exact else transformers.Trainer
    trainer = cls(model, args, train_dataset=Crops(), callbacks=[Kill])
    trainer.train(resume_from_checkpoint=exact or any(folder.glob("checkpoint-*")))


def with_lightning(model, folder, exact, kill):
    class Tuner(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            die_at(self.global_step, kill)
            return self.model(**batch).loss

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), 5e-5, fused=True)
            schedule = transformers.get_linear_schedule_with_warmup(optimizer, 2, STEPS)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    saving = ModelCheckpoint(folder, every_n_train_steps=SAVE_EVERY, save_last=True, save_top_k=0)
    cls = confser.interop.lightning.Trainer if exact else L.Trainer
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = cls(accelerator="cpu", max_steps=STEPS, accumulate_grad_batches=2, callbacks=[saving], **quiet)
    trainer.fit(Tuner(), DataLoader(Crops(), 2, shuffle=True), ckpt_path="last")


def job(train, folder, exact, kill):
    transformers.set_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME).train()
    start = parameters_to_vector(model.parameters()).detach()
    train(model, folder / "run", exact, kill)
    end = parameters_to_vector(model.parameters()).detach()
    torch.save((end, distance(start, end)), folder / "weights.pt")


def distance(a, b):
    return torch.linalg.vector_norm(a - b, dtype=torch.float64).item()


def final_weights(train, folder, exact, kills):
    """The weights at the end of a run, and their distance from those at its start."""
    folder.mkdir(parents=True)
    for kill in (*kills, None):
        process = multiprocessing.get_context("fork").Process(target=job, args=(train, folder, exact, kill))
        process.start()
        process.join()
        assert process.exitcode == (-signal.SIGKILL if kill else 0)
    result = torch.load(folder / "weights.pt")
    shutil.rmtree(folder)
    return result


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in sys.argv[2:] or ["lightning", "transformers"]:
        train = with_lightning if name == "lightning" else with_transformers
        for exact in True, False:
            unbroken, moved = final_weights(train, Path(sys.argv[1], name), exact, ())
            killed, _ = final_weights(train, Path(sys.argv[1], name), exact, KILLS)
            print(
                f"{name}, {'with' if exact else 'without'} confser:",
                f"{(unbroken != killed).sum() / len(killed):.1%} of the weights differ,",
                f"by up to {(unbroken - killed).abs().max():.1g};",
                f"the drift is {distance(unbroken, killed) / moved:.0%} of what training moved them",
                flush=True,
            )
