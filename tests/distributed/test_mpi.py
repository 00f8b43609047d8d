import json
import random
import shutil
import time

import h5py
import numpy as np
import pytest

import confser as cs
from confser.cli import main
from tests.distributed import jobs
from tests.distributed.launching import finished, job, mpi, needs_mpi, on_ranks, started

pytestmark = [needs_mpi, pytest.mark.filterwarnings("ignore:nothing will be saved")]


def alone(until_step):
    model, config, data = jobs.kept()
    return cs.Trainer(model, config).fit(**data, until_step=until_step)


def command(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main(list(map(str, arguments)))
    output = capsys.readouterr()
    return stop.value.code, output.out + output.err


@pytest.fixture(scope="module")
def relay(tmp_path_factory):
    """Every case, begun on two ranks, taken further on four and finished on one."""
    folder = tmp_path_factory.mktemp("relay")
    for count, leg in (2, "begin"), (4, "go_on"), (1, "finish"):
        job(count, leg, folder)
    return folder


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    job(2, "train", folder, 12)
    return folder


@pytest.fixture
def folder(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "moved here")


@pytest.mark.parametrize("name", jobs.CASES)
def test_any_number_of_ranks_gives_the_bytes_of_one_process(name, relay, tmp_path):
    run = None
    for leg, shards in (1, 2), (2, 4), (3, 0):
        run = jobs.first_leg(name) if leg == 1 else (jobs.second_leg, jobs.third_leg)[leg - 2](name, run)
        path = relay / f"{name}-{leg}.h5"
        assert len(cs.read_index(path).shards) == shards
        assert cs.differences(cs.load(path), run) == []
        run.save(tmp_path / "alone.h5")
        if shards:
            cs.consolidate(path, path := tmp_path / "joined.h5")
        assert path.read_bytes() == (tmp_path / "alone.h5").read_bytes()


def test_state_memory_falls_with_the_ranks(tmp_path):
    job(3, "memory", tmp_path)


def test_ranks_agree_on_errors_and_wishes(tmp_path):
    job(2, "agreement", tmp_path)
    cs.restore(tmp_path / "tree.h5", {"rng": (rng := np.random.default_rng())}, only="rng")
    assert rng.random() == np.random.default_rng(0).random()
    assert cs.load(tmp_path / "tree.h5", rank=1)["rng"].random() == np.random.default_rng(1).random()


def test_retention_takes_shards_along_and_clears_orphans(folder):
    names = ["step-00000008.h5", "step-00000008.h5.shards", "step-00000012.h5", "step-00000012.h5.shards"]
    assert sorted(path.name for path in folder.iterdir()) == names
    shutil.copytree(folder / names[1], folder / "step-00000099.h5.shards")
    model, config, data = jobs.kept()
    run = cs.Trainer(model, config).fit(**data, until_step=16, checkpoints=folder)
    assert cs.differences(run, alone(16)) == []
    assert sorted(path.name for path in folder.iterdir()) == [*names[2:], "step-00000016.h5"]
    run.save(folder / names[2])
    assert not (folder / names[3]).exists()


@pytest.mark.parametrize("fault", ["missing", "of another", "no checkpoint", "does not match"])
def test_a_bad_shard_is_named_and_skipped(fault, folder):
    path = folder / "step-00000012.h5"
    shard = cs.read_index(path).shards[1]
    if fault == "missing":
        shard.unlink()
    elif fault == "of another":
        shutil.copy(cs.read_index(folder / "step-00000008.h5").shards[1], shard)
    elif fault == "no checkpoint":
        shard.write_text("hello")
    else:
        values = next(iter(cs.load(shard)["boxes"].values())).tobytes()
        shard.write_bytes(shard.read_bytes().replace(values, values[::-1]))
    target = alone(1)
    for read in cs.load, cs.verify, lambda path: cs.restore(path, target):
        with pytest.raises(cs.DamageError, match=f"{shard.name}.*{fault}"):
            read(path)
    assert cs.differences(target, alone(1)) == []
    with pytest.warns(cs.ConfserWarning, match=shard.name):
        assert cs.Checkpoints(folder).latest().name == "step-00000008.h5"
    assert cs.load(path, only="optimizer/params")["optimizer"]["params"].keys() == target.params.keys()


def test_ranks_fall_back_together(folder):
    cs.read_index(folder / "step-00000012.h5").shards[1].unlink()
    job(3, "train", folder, 13)
    assert cs.differences(cs.Trainer.load(folder), alone(13)) == []


def test_parts_of_a_sharded_checkpoint(folder):
    path, run = folder / "step-00000012.h5", alone(12)
    name = next(iter(run.params))
    loaded = cs.load(path, only=f"optimizer/state/{name}/v")["optimizer"]["state"][name]["v"]
    assert loaded.tobytes() == run.optimizer.state[name]["v"].tobytes()
    with h5py.File(path) as file:
        assert np.array_equal(file[f"optimizer/params/{name}"], run.params[name])
    with path.open("rb") as file, pytest.raises(cs.CheckpointError, match="found from its path"):
        cs.load(file)


def test_the_commands_understand_shards(folder, tmp_path, capsys):
    alone(12).save(tmp_path / "alone.h5")
    assert command(capsys, "verify", folder)[0] == 0
    assert command(capsys, "diff", folder, tmp_path / "alone.h5")[0] == 0
    assert command(capsys, "migrate", folder) == (0, "2 files: 2 up to date\n")
    assert command(capsys, "convert", folder, tmp_path / "one.h5")[0] == 0
    assert cs.differences(cs.load(tmp_path / "one.h5"), alone(12)) == []
    shard = cs.read_index(folder / "step-00000012.h5").shards[0]
    shard.unlink()
    assert f"{shard.name}, missing" in command(capsys, "inspect", folder)[1]
    status, output = command(capsys, "verify", folder)
    assert status == 1 and shard.name in output


def test_the_train_command_needs_no_flag(tmp_path):
    model, config, data = jobs.kept()
    (tmp_path / "run.json").write_text(
        cs.to_json(cs.TrainerConfig(model, cs.replace(config, devices=cs.cpus(1))))
    )
    x, y = data["validation"]
    np.savez(tmp_path / "data.npz", x=data["x"], y=data["y"])
    np.savez(tmp_path / "held.npz", x=x, y=y)
    files = [tmp_path / "run.json", tmp_path / "data.npz", "--validation", tmp_path / "held.npz"]
    for count, step in (2, 7), (3, 9):
        arguments = ["train", *files, "--out", tmp_path / "out", "--json", "--until-step", step]
        arguments += ["--set", "devices=4"]
        result = mpi(count, "-c", "from confser.cli import main; main()", *arguments)
        assert json.loads(result.stdout)["step"] == step
    assert result.stderr.count("resuming") == 1
    assert cs.differences(cs.Trainer.load(tmp_path / "out"), alone(9)) == []


@pytest.mark.parametrize(("what", "told"), [("raise", "ZeroDivisionError"), ("exit", "rank 1")])
def test_a_failure_on_one_rank_ends_the_job(what, told, tmp_path):
    result = job(2, "train", tmp_path, 12, what, 6, check=False)
    assert result.returncode and told in result.stderr
    assert cs.Trainer.load(tmp_path).step == 4


def test_a_signal_to_one_rank_saves_and_stops_all(tmp_path):
    assert job(2, "train", tmp_path, 12, "sigterm", 7, check=False).returncode == 143
    assert cs.differences(cs.Trainer.load(tmp_path), alone(7)) == []


def kill_while_overwriting(folder, rank, call):
    """The step that the file then holds, and whether the save got through."""
    job_ended = job(2, "killed", folder, rank, call, check=False).returncode == 0
    cs.verify(folder / "step-00000004.h5")
    run = cs.load(folder / "step-00000004.h5")
    assert cs.differences(run, alone(run.step)) == []
    return run.step, job_ended


def test_a_kill_before_the_commit_leaves_the_old_checkpoint(tmp_path):
    job(2, "train", tmp_path, 4)
    assert kill_while_overwriting(tmp_path, 1, 1) == (4, False)
    assert kill_while_overwriting(tmp_path, 0, 5) == (4, False)


@pytest.mark.stress
@pytest.mark.parametrize("rank", [0, 1])
def test_a_kill_at_every_call_leaves_the_old_or_the_new(rank, tmp_path):
    job(2, "train", tmp_path, 4)
    call = 0
    while not kill_while_overwriting(tmp_path, rank, call)[1]:
        call += 1
    assert call >= 4
    assert len(list((tmp_path / "step-00000004.h5.shards").iterdir())) == 2


@pytest.mark.stress
def test_jobs_of_any_size_that_are_killed_at_random_finish_the_same_run(tmp_path):
    rng = random.Random(0)
    for _ in range(20):
        with started(
            on_ranks(rng.randint(2, 4), "-m", "tests.distributed.jobs", "train", tmp_path, 4000)
        ) as process:
            time.sleep(rng.uniform(1, 3))
            process.kill()
            finished(process)
    job(2, "train", tmp_path, 4000)
    assert cs.differences(cs.Trainer.load(tmp_path), alone(4000)) == []
