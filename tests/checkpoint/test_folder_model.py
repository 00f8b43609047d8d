"""Several stores, incremental or not, on a folder or a bucket, against a model of what it must still hold."""

import os
import shutil
import tempfile
import warnings
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import confser as cs
from tests.buckets.fixtures import Place
from tests.checkpoint.helpers import ROOT

KEEP = [cs.Latest(2), cs.Best("score", mode="max")]
OLD = ["optimizer.h5", "sharded.h5"]

stores = st.integers(0, 2)
scores = st.none() | st.integers(0, 9)


@dataclass(eq=False)
class File:
    step: int
    value: int | str
    """A number of its own for each content, or the name of a file of format 1."""
    score: float | None = None
    sound: bool = True
    read_only: bool = False


@dataclass
class Writer:
    store: cs.Checkpoints
    seen: int
    """The step that it last saved or restored, or else the highest when it was made."""
    own: set = field(default_factory=set)


def tree(value):
    return {"value": value, "w": np.full(50, value), "frozen": np.arange(50.0) + value // 4 / 7}


def metrics(score):
    return None if score is None else {"score": score}


def dying_at(call):
    """Makes this process die before its `call`-th change to the disk."""
    calls = count()

    def mortal(function):
        return lambda *arguments: os._exit(0) if next(calls) == call else function(*arguments)

    for name in ("fsync", "link", "replace", "unlink"):
        setattr(os, name, mortal(getattr(os, name)))


class OnDisk:
    is_local = True

    def __init__(self):
        self.folder = Path(tempfile.mkdtemp())

    def files(self):
        return {
            path.relative_to(self.folder).as_posix(): path.read_bytes() for path in self.folder.rglob("*.h5")
        }

    def write(self, name, data):
        (self.folder / name).parent.mkdir(exist_ok=True)
        (self.folder / name).unlink(missing_ok=True)
        (self.folder / name).write_bytes(data)

    def interrupt(self, save, call):
        if not (child := os.fork()):
            try:
                dying_at(call)
                save()
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0

    def close(self):
        shutil.rmtree(self.folder)


class InBucket:
    is_local = False

    def __init__(self, place):
        self.place = Place(place.client, place.proxy)
        self.folder, self.write = self.place.url, self.place.write

    def files(self):
        return {name: self.place.read(name) for name in self.place.names() if name.endswith(".h5")}

    def interrupt(self, save, call):
        """The service acts on one more change, whose answer is lost, and then on none."""
        changes = count()

        def fault(request):
            if request.method not in ("GET", "HEAD") and next(changes) == call:
                self.place.proxy.fault = lambda request: "drop"
                return "lose"
            return None

        self.place.proxy.fault = fault
        with suppress(cs.CheckpointError):
            save()
        self.place.proxy.fault = lambda request: None

    def close(self):
        pass


class Folder(RuleBasedStateMachine):
    def __init__(self, storage):
        super().__init__()
        self.storage, self.folder = storage, storage.folder
        self.path = cs.Checkpoints(self.folder).path
        self.files, self.set_aside, self.values = {}, [], count(1)

    def teardown(self):
        self.storage.close()

    def sound(self):
        return [file for _, file in sorted(self.files.items()) if file.sound]

    def top(self):
        return max(self.files, default=-1)

    def best_score(self, files):
        return max((file.score for file in [*self.set_aside, *files] if file.score is not None), default=None)

    def new_writer(self, background=False, incremental=False):
        return Writer(
            cs.Checkpoints(self.folder, KEEP, background=background, incremental=incremental), self.top()
        )

    def listing(self):
        return {name: data for name, data in self.storage.files().items() if name.startswith("step-")}

    def paths(self):
        return [self.folder / name for name in self.listing() if "/" not in name]

    def assert_just_the_named_packs_stay(self):
        named = {pack.name for path in self.paths() for pack in cs.read_index(path).packs}
        assert {name.partition("/")[2] for name in self.storage.files() if name.startswith("blocks")} == named

    def allow_retention(self):
        """It may have deleted only what neither policy would keep, even if that file were sound."""
        for file in [file for file in self.files.values() if not self.path(file.step).exists()]:
            others = [each for each in self.sound() if each is not file]
            best = self.best_score(others)
            assert not file.read_only and sum(each.step > file.step for each in others) >= 2
            assert best is not None and (file.score is None or file.score <= best)
            del self.files[file.step]
        names = [path.name for path in self.folder.iterdir() if "-rated-" in path.name]
        best = self.best_score(self.sound())
        self.set_aside = [
            file
            for file in self.set_aside
            if file.score == best != self.best_of_current()
            or any(cs.load(self.folder / name)["value"] == file.value for name in names)
        ]

    def best_of_current(self):
        return max((file.score for file in self.sound() if file.score is not None), default=None)

    @initialize(old=st.lists(st.sampled_from(OLD), max_size=2), incremental=st.integers(0, 3))
    def begin(self, old, incremental):
        for step, name in enumerate(old):
            source = ROOT / "fixtures/format-1" / name
            self.storage.write(self.path(step).name, source.read_bytes())
            for shard in Path(f"{source}.shards").glob("*"):
                self.storage.write(f"{self.path(step).name}.shards/{shard.name}", shard.read_bytes())
            self.files[step] = File(step, name)
        self.writers = [self.new_writer(who == 2, who < incremental) for who in range(3)]

    @rule(who=stores, background=st.booleans(), incremental=st.booleans())
    def open_anew(self, who, background, incremental):
        self.writers[who] = self.new_writer(background, incremental)

    @rule(who=stores, ahead=st.integers(1, 2), score=scores)
    def carry_on(self, who, ahead, score):
        self.save(who, self.top() + ahead, score, same=False, rewind=False)

    @rule(who=stores, back=st.integers(0, 2), score=scores, same=st.booleans(), rewind=st.booleans())
    def save_again(self, who, back, score, same, rewind):
        self.save(who, max(self.top() - back, 0), score, same, rewind)

    @rule(who=stores, score=st.integers(0, 9), same=st.booleans())
    def save_and_get_preempted(self, who, score, same):
        step = self.top() + 1
        for rating, repeating in (score, False), (None, same):
            self.save(who, step, rating, repeating, rewind=False)

    def save(self, who, step, score, same, rewind):
        writer, old, before = self.writers[who], self.files.get(step), self.listing()
        same = same and old is not None and old.sound and isinstance(old.value, int)
        value = old.value if same else next(self.values)
        later = [file for file in self.files.values() if file.step > step]
        latest = self.sound()[-1] if self.sound() else None
        below = latest is not None and latest.step > step
        foreign = latest is not None and latest.value not in writer.own
        locked = (rewind and any(file.read_only for file in later)) or (old and old.read_only and not same)
        clash = below or (foreign and (latest.step == step or latest.step > writer.seen))
        try:
            with writer.store:
                writer.store.save(step, tree(value), metrics=metrics(score), rewind=rewind)
        except cs.CheckpointError:
            carries_on = not below and (not foreign or (not writer.own and writer.seen >= latest.step < step))
            assert locked or (old and old.read_only) or not (rewind or carries_on)
            assert self.listing() == before
            return
        assert not locked and (rewind or same or not clash)
        if same:
            old.score = old.score if score is None else score
        else:
            if old and old.sound and old.score is not None and score is None and not rewind:
                self.set_aside.append(old)
            self.files[step] = File(step, value, score)
        if rewind:
            self.files = {at: file for at, file in self.files.items() if at <= step}
            self.set_aside = [file for file in self.set_aside if file.step <= step]
        writer.seen = step
        writer.own.add(value)
        assert cs.read_index(self.path(step)).metrics == (metrics(self.files[step].score) or {})
        self.allow_retention()
        self.assert_just_the_named_packs_stay()

    @precondition(lambda self: hasattr(os, "fork"))
    @rule(call=st.integers(0, 10), score=scores, incremental=st.booleans())
    def get_killed_while_saving(self, call, score, incremental):
        file, store = (
            File(self.top() + 1, next(self.values), score),
            self.new_writer(False, incremental).store,
        )
        self.storage.interrupt(lambda: store.save(file.step, tree(file.value), metrics=metrics(score)), call)
        if self.path(file.step).exists():
            self.files[file.step] = file
        self.allow_retention()

    @precondition(lambda self: self.sound() and isinstance(self.sound()[-1].value, int))
    @rule(who=stores)
    def restore(self, who):
        writer, latest, target = self.writers[who], self.sound()[-1], tree(-1)
        assert writer.store.restore(target) == latest.step
        assert cs.differences(target, tree(latest.value)) == []
        writer.seen = latest.step
        writer.own.add(latest.value)

    @precondition(lambda self: self.sound())
    @rule(which=st.integers(0, 3), how=st.sampled_from(["w", "frozen", "annotate", "protect"]))
    def meddle(self, which, how):
        file = self.sound()[-1 - which % len(self.sound())]
        path = self.path(file.step)
        if file.read_only or isinstance(file.value, str):
            return
        if how in ("w", "frozen"):
            self.damage(path, tree(file.value)[how].tobytes())
        elif not self.storage.is_local:
            return
        elif how == "annotate":
            with h5py.File(path, "r+") as opened:
                opened.attrs["note"] = "a good one"
        else:
            path.chmod(0o444)
            file.read_only = True

    def damage(self, path, block):
        """That hits each checkpoint that has these values in the same file."""
        files = self.storage.files()

        def holder_for(path):
            names = [path.name, *(f"blocks.shards/{pack.name}" for pack in cs.read_index(path).packs)]
            return [name for name in names if block in files[name]][-1]

        holder = holder_for(path)
        hit = [
            file
            for file in self.sound()
            if isinstance(file.value, int)
            and block in [tree(file.value)[name].tobytes() for name in ("w", "frozen")]
            and holder_for(self.path(file.step)) == holder
        ]
        # The model does not follow what becomes of these.
        if holder != path.name and (self.set_aside or any(file.read_only for file in hit)):
            return
        self.storage.write(holder, files[holder].replace(block, bytes(len(block))))
        for file in hit:
            file.sound = False

    @invariant()
    def the_latest_and_the_best_are_found(self):
        reader = cs.Checkpoints(self.folder)
        assert reader.steps() == sorted(self.files)
        for file in self.sound():
            loaded = cs.load(self.path(file.step), raw=True)
            if isinstance(file.value, int):
                assert cs.differences(loaded, tree(file.value)) == []
        if self.files and not self.sound():
            with pytest.raises(cs.CorruptCheckpointError):
                reader.latest(verify=True)
        else:
            assert reader.latest(verify=True) == (self.path(self.sound()[-1].step) if self.files else None)
        if len(self.sound()) < len(self.files) and not self.storage.is_local:
            return  # There `best` reads no arrays.
        best, found = self.best_score(self.sound()), reader.best("score")
        if best is None:
            assert found is None
        else:
            winners = [file.value for file in [*self.set_aside, *self.sound()] if file.score == best]
            assert cs.load(found)["value"] in winners


def run_model(new_storage, examples):
    options = settings(max_examples=examples, stateful_step_count=30, deadline=None, derandomize=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", cs.ConfserWarning)
        run_state_machine_as_test(lambda: Folder(new_storage()), settings=options)


@pytest.mark.parametrize("examples", [25, pytest.param(300, marks=pytest.mark.stress)])
def test_the_last_sound_checkpoint_and_the_best_are_never_lost(examples):
    run_model(OnDisk, examples)


@pytest.mark.parametrize("examples", [5, pytest.param(20, marks=pytest.mark.stress)])
def test_nor_are_they_in_a_bucket(place, examples):
    run_model(lambda: InBucket(place), examples)
