"""Whether a FlatOptimizer's saved state fits a parameter group, and how an older version's comes to."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from confser.errors import CheckpointMismatchError, listing
from confser.interop.torch.optimizers.flat_group import FlatGroup, adjusted, migrated_options
from confser.interop.torch.state.tensors import to_array, to_tensor
from confser.optim import OptimizerConfig
from confser.optim.layout import MASTER
from confser.serial import MigrationStep, diff, from_dict, upgrade_state

Slots = dict[str, Any]
Upgrade = Callable[[Slots], Slots]

STEPS = "@steps"
"""The key of a parameter's step count. No updater can have a slot of this name."""
_NOT_THE_UPDATERS = (STEPS, MASTER)


def check_group(group: FlatGroup, number: int, state_dict: dict[str, Any]) -> Upgrade | None:
    """Refuse what does not fit, without reading a tensor. Returns the state migration, if one is due."""
    saved, options = state_dict["configs"][number], state_dict["param_groups"][number]
    migrations: list[MigrationStep] = []
    config = from_dict(saved, steps=migrations)
    if changes := diff(config, OptimizerConfig(*group.settings)):
        listed = "; ".join(map(str, changes))
        raise CheckpointMismatchError(f"the saved config of group {number} differs: {listed}")
    if fields := migrated_options(saved["updater"], config.updater):
        raise CheckpointMismatchError(
            f"a migration changes {listing(fields)} in the updater of group {number}, but the saved group "
            "and its schedulers hold the old numbers"
        )
    is_due = any(step.changes_state and step.config is config.updater for step in migrations)
    upgrade = partial(upgrade_state, migrations, config.updater)
    numbers = {key: option for key, option in options.items() if isinstance(option, int | float)}
    wanted = set(adjusted(group.settings, group.group | numbers).updater.slots)
    # A trial on one parameter finds a faulty migration while the target is still unchanged.
    for key in options["params"][:1]:
        own = state_dict["state"][key]
        found = set(own).difference(_NOT_THE_UPDATERS)
        if is_due:
            with np.errstate(all="ignore"):
                found = set(upgrade({slot: np.ones(own[slot].shape, np.float32) for slot in found}))
        if found != wanted:
            raise CheckpointMismatchError(
                f"the saved state of group {number} has the slots {sorted(found)}, but the updater has "
                f"{sorted(wanted)}; one whose slots change needs a new version with a state migration"
            )
    return upgrade if is_due else None


def upgraded(state: Slots, upgrade: Upgrade | None) -> Slots:
    """One parameter's state. A migration gets numpy arrays of its own, as it does without torch."""
    if upgrade is None:
        return state
    kept = {key: state[key] for key in _NOT_THE_UPDATERS if key in state}
    slots = upgrade({slot: to_array(state[slot]).copy() for slot in state if slot not in kept})
    return {slot: to_tensor(np.array(values)) for slot, values in slots.items()} | kept
