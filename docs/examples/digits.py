"""Train on handwritten digits, get killed in mid-epoch, and finish the very same run in a new process."""

import hashlib
import multiprocessing
import os
import signal
import tempfile
from pathlib import Path

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import confser as cs

x, x_test, y, y_test = train_test_split(*load_digits(return_X_y=True), test_size=0.25, random_state=0)


def train(folder, listeners=()):
    """All that a training script needs. Run it again, and it carries on from the folder."""
    net = cs.Sequential(
        [cs.Dense(128, activation=cs.ReLU()), cs.Dropout(0.2), cs.Dense(10)], input=cs.FeedForward(64)
    )
    config = cs.TrainingConfig(
        loss=cs.CrossEntropy(),
        updater=cs.Adam(cs.CosineSchedule(0.01, steps=1300)),
        batch_size=32,
        seed=7,
        normalizer=cs.ImageScaling(max_pixel=16),
        evaluators=[cs.Accuracy()],
        listeners=[cs.ProgressBar(), cs.History(), cs.Checkpointing(steps=100)],
    )
    return cs.Trainer(net, config).fit(x, y, epochs=30, checkpoints=folder, listeners=listeners)


class Kill(cs.Listener):
    """Stands in for a power cut: the process gets no chance to save."""

    def on_batch(self, event, state):
        if event.run.step == 555:
            print("\x1b[?25h" if os.isatty(1) else "", flush=True)  # give back the progress bar's cursor
            os.kill(os.getpid(), signal.SIGKILL)


def in_a_new_process(*arguments):
    process = multiprocessing.get_context("spawn").Process(target=train, args=arguments)
    process.start()
    process.join()
    return process.exitcode


if __name__ == "__main__":
    Path("runs").mkdir(exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="digits-", dir="runs"))

    print("Training, until the process is killed", flush=True)
    assert in_a_new_process(folder / "resumed", [Kill()]) == -signal.SIGKILL
    saved = cs.Trainer.load(folder / "resumed")
    print(f"Resuming from step {saved.step}, in the middle of epoch {saved.epoch + 1}", flush=True)
    assert in_a_new_process(folder / "resumed") == 0
    print("Training again without a break, to compare", flush=True)
    train(folder / "unbroken")

    files = {name: cs.Checkpoints(folder / name).latest() for name in ("resumed", "unbroken")}
    accuracy = cs.Trainer.load(files["resumed"]).evaluate(x_test, y_test)["accuracy"]
    print(f"\nheld-out accuracy  {accuracy:.1%}")
    for name, file in files.items():
        print(f"{name:8} SHA-256   {hashlib.sha256(file.read_bytes()).hexdigest()[:48]}")
    print(f"checkpoint         {os.path.relpath(files['resumed'])}")
    assert files["resumed"].read_bytes() == files["unbroken"].read_bytes()
