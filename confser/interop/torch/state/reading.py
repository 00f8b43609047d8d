"""Reads the checkpoints of torch.save, Lightning and Transformers, for `confser.restore`."""

import json
import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from confser.checkpoint import nodes
from confser.errors import CheckpointError, CorruptCheckpointError, Remedy, installing
from confser.interop import seals
from confser.interop.torch import internals
from confser.interop.torch.state.module_notes import state_dict_notes
from confser.interop.torch.state.state_dicts import StateDict
from confser.interop.torch.state.tensors import to_tensor
from confser.interop.weights.files import read_weights_and_notes
from confser.remote import FilePath, as_path

# Before it, a crafted file could corrupt memory in spite of weights_only (CVE-2026-24747).
_SAFE_SINCE = "2.10"
# In the order in which Transformers prefers them.
_MODEL_FILES = tuple(
    name + index for name in ("model.safetensors", "pytorch_model.bin") for index in ("", ".index.json")
)
_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_TRAINER_FILES = {"optimizer": "optimizer.pt", "scheduler": "scheduler.pt", "scaler": "scaler.pt"}


def read_checkpoint(path: FilePath) -> Any:
    """Read another program's checkpoint, as a tree that `cs.restore` and `cs.save` take.

    | `path` | The tree |
    |---|---|
    | A file of `torch.save` | What was saved. |
    | Lightning's `.ckpt` | "model", "optimizer", "scheduler" and "scaler"; the rest under "lightning". |
    | A Transformers folder | "model", "optimizer", "scheduler" and "scaler"; its "trainer_state". |
    | A safetensors file, or an index of shards | The state dict. |

    Pickles are read by `torch.load(weights_only=True)` alone, which needs torch 2.10.

    Args:
        path: A path or URL.

    Returns:
        The tree, in memory. It has a key only if the checkpoint has such a part. Several optimizers or
            schedulers come as a list.

    Raises:
        CheckpointError: The file is missing or damaged, or holds objects that only unpickling could build.

    Examples:
        >>> import torch
        >>> from confser.interop.torch import read_checkpoint
        >>> torch.save({"model": torch.nn.Linear(2, 1).state_dict(), "step": 7}, "old.pt")
        >>> state = {"model": torch.nn.Linear(2, 1), "step": 0}
        >>> cs.restore(read_checkpoint("old.pt"), state)
        >>> state["step"]
        7
    """
    source = as_path(path)
    if source.is_dir():
        return _read_folder(source)
    tree = _read_file(source)
    return _from_lightning(tree) if isinstance(tree, dict) and "pytorch-lightning_version" in tree else tree


def _read_folder(folder: Path) -> dict[str, Any]:
    tree = {}
    for key, names in {"model": _MODEL_FILES, "adapter": _ADAPTER_FILES}.items():
        if name := next((name for name in names if (folder / name).is_file()), None):
            tree[key] = _read_file(folder / name)
    if not tree:
        raise CheckpointError(f"the folder {folder} has none of {', '.join(_MODEL_FILES)}; name a file in it")
    tree |= {
        key: _read_file(folder / name) for key, name in _TRAINER_FILES.items() if (folder / name).is_file()
    }
    if (state := folder / "trainer_state.json").is_file():
        tree["trainer_state"] = _read_json(state)
    return tree


def _read_file(path: Path) -> Any:
    if path.name.lower().endswith(".index.json"):
        return _read_shards(path)
    if path.suffix.lower() != ".safetensors":
        return _with_versions(_unpickle(path))
    arrays, notes = read_weights_and_notes(path)
    tensors = {
        id(array): to_tensor(array if array.flags.writeable else array.copy()) for array in arrays.values()
    }
    return _state_dict({name: tensors[id(array)] for name, array in arrays.items()}, notes)


def _read_shards(index: Path) -> dict[str, Any]:
    content = _read_json(index)
    files = content.get("weight_map") if isinstance(content, dict) else None
    if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
        raise CorruptCheckpointError(f'{index} has no "weight_map" from names to files')
    for name in files.values():
        if not re.fullmatch(r"[^/\\:\0]+\.(safetensors|bin)", name):
            raise CheckpointError(f"{index} names {name[:200]!r}, which is no file of weights beside it")
    shards = {name: _read_file(index.parent / name) for name in dict.fromkeys(files.values())}
    for key, name in files.items():
        if not isinstance(shards[name], Mapping) or key not in shards[name]:
            raise CorruptCheckpointError(f"{index} puts {key!r} in {name}, which lacks it")
    return {key: shards[name][key] for key, name in files.items()}


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror or error}") from error
    except (ValueError, RecursionError) as error:
        raise CorruptCheckpointError(f"{path} is no sound JSON: {error}") from error


def _unpickle(path: Path) -> Any:
    if torch.__version__ < _SAFE_SINCE:
        remedy = installing(f"torch>={_SAFE_SINCE}")
        raise CheckpointError(f"torch {torch.__version__} cannot read {path} safely", remedy=remedy)
    try:
        file = path.open("rb")
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror or error}") from error
    with file:
        seals.check_file(file, path)  # torch writes checksums, and never compares them.
        file.seek(0)
        try:
            return torch.load(file, map_location="cpu", weights_only=True)
        except MemoryError:
            raise
        except Exception as error:  # A damaged pickle can raise anything.
            if isinstance(error, pickle.UnpicklingError) and (
                found := re.search(r"GLOBAL ([\w.]+)", str(error))
            ):
                advice = (
                    "if you trust the file, allow that class with torch.serialization.add_safe_globals first"
                )
                raise CheckpointError(
                    f"{path} holds a {found[1]}, which only unpickling could build",
                    remedy=Remedy("safe_globals", advice, found[1]),
                ) from None
            raise CorruptCheckpointError(f"{path} is no sound file of torch.save: {error!r:.300}") from error


def _with_versions(tree: Any, depth: int = 0) -> Any:
    """Keeps what each state dict says of its modules' versions, on which their load hooks depend."""
    if internals.metadata_of(tree):
        return _state_dict(tree, state_dict_notes(tree))
    if depth < nodes.MAX_DEPTH and type(tree) in (dict, list):
        for key, child in list(tree.items() if isinstance(tree, dict) else enumerate(tree)):
            tree[key] = _with_versions(child, depth + 1)
    return tree


def _state_dict(entries: Mapping[str, Any], notes: Mapping[str, Any]) -> Any:
    if not notes:
        return entries
    state = StateDict(entries)
    vars(state).update(getattr(entries, "__dict__", {}))
    state.runtime = {nodes.NOTES: {nodes.VERSIONS: None, **notes}}
    return state


def _from_lightning(saved: dict[str, Any]) -> dict[str, Any]:
    tree = {"model": saved.pop("state_dict")} if "state_dict" in saved else {}
    for key, theirs in {"optimizer": "optimizer_states", "scheduler": "lr_schedulers"}.items():
        if states := saved.pop(theirs, None):
            tree[key] = states[0] if len(states) == 1 else states
    if "MixedPrecision" in saved:
        tree["scaler"] = saved.pop("MixedPrecision")
    return tree | {"lightning": saved}
