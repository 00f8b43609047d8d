"""Every private name of Lightning that confser uses. Its loops keep state that no hook reaches."""

from typing import Any

from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.connectors.logger_connector.result import _Metadata, _ResultMetric, _Sync
from lightning.pytorch.utilities import move_data_to_device

from confser.interop.torch.trainers import changed

SET_LATER = ("_last_val_time", "_train_start_time")
"""The attributes of a trainer that its constructor does not set."""
_METRICS = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")
_OF_LOGGING = ("_first_loop_iter", "_current_fx")
_OF_RESULTS = ("cumulated_batch_size", "has_reset", "_forward_cache", "_update_count", "_computed")
_OF_META = ("fx", "name", "prog_bar", "logger", "on_step", "on_epoch", "enable_graph", "add_dataloader_idx")
_OF_MODEL_CHECKPOINTS = (
    "_last_global_step_saved",
    "_last_checkpoint_saved",
    "_defer_save_until_validation",
    "current_score",
)


def folder_of(callback: Any, trainer: Any) -> Any:
    return callback._ModelCheckpoint__resolve_ckpt_dir(trainer)


def training_loaders(trainer: Any) -> list[Any]:
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else list(combined.flattened)


def validation_loaders(trainer: Any) -> list[Any]:
    combined = trainer.fit_loop.epoch_loop.val_loop._combined_loader
    return [] if combined is None else list(combined.flattened)


def build_validation_loaders(trainer: Any) -> None:
    trainer.validating = True
    trainer.fit_loop.epoch_loop.val_loop.setup_data()
    trainer.training = True


def will_build_loaders(trainer: Any) -> bool:
    return trainer.fit_loop._combined_loader is None or bool(trainer.fit_loop._should_reload_train_dl)


def drop_loaders(trainer: Any) -> None:
    trainer.fit_loop._combined_loader = None


def call_epoch_start_hooks(trainer: Any) -> None:
    call._call_callback_hooks(trainer, "on_train_epoch_start")
    call._call_lightning_module_hook(trainer, "on_train_epoch_start")


def reads_ahead(trainer: Any) -> bool:
    """Lightning holds one batch of a loader with no length, to know which is the last."""
    fetcher = trainer.fit_loop._data_fetcher
    return hasattr(fetcher, "prefetch_batches") and fetcher.length is None


def is_cut_short(trainer: Any) -> bool:
    loop = trainer.fit_loop.epoch_loop
    return bool(loop.done and not loop._num_ready_batches_reached())


def forget_the_restart(trainer: Any) -> None:
    """Lightning would guess from its counters in which hook the run stopped, and skip or repeat some work."""
    epoch_loop = trainer.fit_loop.epoch_loop
    for loop in (trainer.fit_loop, epoch_loop, epoch_loop.val_loop):
        loop.on_iteration_done()


def forget_metric_ids(trainer: Any) -> None:
    """A module lists its metrics by `id`, and a restore has brought back those of another process."""
    trainer.lightning_module._metric_attributes = None


def may_remove(trainer: Any, decide: Any, *args: Any, **options: Any) -> bool:
    """Lightning spares the file that a script names to resume from. One that "last" led to is rotated."""
    with changed(trainer._checkpoint_connector, _ckpt_path=None):
        return bool(decide(*args, **options))


def mark_cycled(trainer: Any, cycled: list[bool]) -> None:
    """An epoch over several loaders ends when each has run out once."""
    iterator = trainer.fit_loop._combined_loader._iterator
    if hasattr(iterator, "_consumed"):
        iterator._consumed = [a or b for a, b in zip(iterator._consumed, cycled, strict=True)]


def unsaved_state(trainer: Any) -> dict[str, Any]:
    logging, epoch_loop = trainer._logger_connector, trainer.fit_loop.epoch_loop
    return {
        "metrics": {name: dict(getattr(logging, name)) for name in _METRICS},
        "logging": _some(logging, _OF_LOGGING),
        "results": {key: _result_state(each) for key, each in epoch_loop._results.items()},
        "reloaded": trainer.fit_loop._last_train_dl_reload_epoch,
        "validated": dict(epoch_loop.val_loop._seen_batches_per_dataloader),
    }


def set_unsaved_state(trainer: Any, state: dict[str, Any]) -> None:
    logging, epoch_loop = trainer._logger_connector, trainer.fit_loop.epoch_loop
    state = move_data_to_device(state, trainer.strategy.root_device)
    vars(logging).update(state["metrics"] | state["logging"])
    for key, result in state["results"].items():
        if restored := _result(trainer, result):
            epoch_loop._results[key] = restored[0]
    trainer.fit_loop._last_train_dl_reload_epoch = state["reloaded"]
    epoch_loop.val_loop._seen_batches_per_dataloader.update(state["validated"])


def model_checkpoint_states(trainer: Any) -> dict[str, Any]:
    callbacks = [each for each in trainer.checkpoint_callbacks if isinstance(each, ModelCheckpoint)]
    return {each.state_key: [str(each.dirpath), _some(each, _OF_MODEL_CHECKPOINTS)] for each in callbacks}


def set_model_checkpoint_states(trainer: Any, states: dict[str, Any]) -> None:
    for callback in trainer.checkpoint_callbacks:
        if callback.state_key in states:
            folder, state = states[callback.state_key]
            kept = state if folder == str(callback.dirpath) else {**state, "_last_checkpoint_saved": ""}
            vars(callback).update(kept)


def _some(owner: Any, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: vars(owner)[name] for name in names if name in vars(owner)}


def _result_state(result: Any) -> dict[str, Any]:
    """What `self.log` has summed so far in this epoch."""
    meta = result.meta
    reduction = "mean" if meta.is_mean_reduction else "sum" if meta.is_sum_reduction else None
    return {
        "meta": _some(meta, (*_OF_META, "dataloader_idx", "metric_attribute"))
        | {"reduce_fx": reduction or ("max" if meta.is_max_reduction else "min")},
        "sync": {"_should": meta.sync.should, "rank_zero_only": meta.sync.rank_zero_only},
        "values": _some(result, (*_OF_RESULTS, "value") if result.is_tensor else _OF_RESULTS),
    }


class _RestoredMetadata(_Metadata):
    def __eq__(self, other: object) -> bool:
        """`self.log` compares its arguments with these. It has the functions and the group that they lack."""
        vars(self).update(vars(other))
        return True


def _result(trainer: Any, state: dict[str, Any]) -> list[Any]:
    meta, is_tensor = _RestoredMetadata(**state["meta"]), "value" in state["values"]
    meta.sync = _Sync(fn=trainer.strategy.reduce, **state["sync"])
    result = _ResultMetric(meta, is_tensor)
    vars(result).update({name: each for name, each in state["values"].items() if name in _OF_RESULTS})
    metric = dict(trainer.lightning_module.named_modules()).get(meta.metric_attribute)
    result.value = state["values"]["value"] if is_tensor else metric
    return [] if result.value is None else [result]
