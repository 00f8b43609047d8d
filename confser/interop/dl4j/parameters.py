"""Each of DL4J's parameters: where it lies, and how it is trained."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from confser import optim
from confser.errors import ConfigError
from confser.interop.dl4j.java import JavaObject, blaming
from confser.interop.dl4j.layers import wrappers_and_core
from confser.interop.dl4j.layouts import Block, blocks_of
from confser.interop.dl4j.stand_ins import UnknownSchedule
from confser.interop.dl4j.structure import FREEZERS
from confser.interop.dl4j.topology import Entry, Topology
from confser.interop.dl4j.updaters import for_batch_means, per_example
from confser.optim.plan import Settings
from confser.serial import replace

FROZEN = Settings(optim.Frozen(), (), None, ())


class Stored(NamedTuple):
    """A block in its place in coefficients.bin."""

    entry: Entry
    block: Block
    offset: int
    settings: Settings
    state_group: Any
    """Neighbours with equal groups share a stretch of updaterState.bin."""
    slots: dict[str, int] | None
    """The slots that DL4J stores for it, each with its divisor. None if they are not known."""

    @property
    def names(self) -> list[str]:
        return [f"{self.entry.name}/{name}" for name in self.block.targets]


def stored_parameters(topology: Topology) -> list[Stored]:
    parameters: list[Stored] = []
    offset = 0
    barriers = [
        index
        for index, entry in enumerate(topology.entries)
        if topology.sequential and "FrozenLayer" in wrappers_and_core(entry.java)[0]
    ]
    for index, entry in enumerate(topology.entries):
        cut_off = index < max(barriers, default=0)
        for block in (blocks_of(entry.java) or ()) if entry.conf else ():
            with blaming(entry.java.path):
                parameters.append(_stored(entry, block, offset, cut_off))
            offset += block.size
    return parameters


def _stored(entry: Entry, block: Block, offset: int, cut_off: bool) -> Stored:
    wrappers, core = wrappers_and_core(entry.java)
    assert entry.conf is not None
    context = core.context
    if "FrozenLayer" in wrappers or block.kind == "statistic":
        return Stored(entry, block, offset, FROZEN, None, {})
    normalization = _normalization(core, block)
    java = _updater_of(entry.conf, core, block)
    divisors: dict[str, int] = {}
    try:
        if java is None:
            raise core.error("it has no updater")
        java.ignore("stateGroup")
        updater = java.translated()
        if context.summed_gradients:
            with blaming(java.path):
                updater, divisors = for_batch_means(
                    updater, context, isinstance(normalization, optim.Renormalize)
                )
        slots = {slot: divisors.get(slot, 1) for slot in updater.slots}
    except ConfigError as error:
        updater, slots = optim.Sgd(UnknownSchedule(context.block(error))), None
    group = java and (java.fields, entry.name if block.pretrain_only else None)
    if cut_off or FREEZERS.intersection(wrappers):
        core.caveat(
            "a layer that gets no gradient is frozen, while DL4J's penalties and momentum still move it"
        )
        return Stored(entry, block, offset, FROZEN, group, slots)
    penalties = tuple(_penalties(entry.conf, core, block))
    if penalties and core.name.startswith(("Depthwise", "Separable")) and core.get("hasBias", True):
        core.caveat("DL4J shifts this kind of layer's penalties from its last weights to its bias")
    if "Bidirectional" in wrappers and core.name.endswith("LSTM"):
        core.caveat("with a feature mask, DL4J's backward LSTM reads the padding, and confser's does not")
    settings = Settings(updater, penalties, normalization, tuple(_constraints(core, block)))
    return Stored(entry, block, offset, settings, group, slots)


def _updater_of(conf: JavaObject, core: JavaObject, block: Block) -> JavaObject | None:
    if own := conf.get("updaterByParam", {}).get(block.key):
        return core.within(own, "updater")
    keys = ["biasUpdater", "iupdater", "updater"] if block.kind == "bias" else ["iupdater", "updater"]
    return next((core.child(key) for key in keys if core.get(key)), None)


def _penalties(conf: JavaObject, core: JavaObject, block: Block) -> Iterator[optim.Regularization]:
    if block.kind == "unpenalized":
        return
    key = "regularizationBias" if block.kind == "bias" else "regularization"
    for index, fields in enumerate(conf.get("regularizationByParam", {}).get(block.key, core.get(key, ()))):
        try:
            penalty = core.within(fields, f"{key}[{index}]").translated()
        except ConfigError as error:
            penalty = optim.L2(UnknownSchedule(core.context.block(error)))
        if core.context.summed_gradients:
            penalty = replace(penalty, coefficient=per_example(penalty.coefficient, core.context))
        yield penalty


def _normalization(core: JavaObject, block: Block) -> optim.GradientNormalization | None:
    modes: dict[str, Any] = {
        "None": None,
        "RenormalizeL2PerLayer": lambda _: optim.Renormalize("layer"),
        "RenormalizeL2PerParamType": lambda _: optim.Renormalize("parameter"),
        "ClipElementWiseAbsoluteValue": optim.ClipValue,
        "ClipL2PerLayer": lambda threshold: optim.ClipNorm(threshold, "layer"),
        "ClipL2PerParamType": lambda threshold: optim.ClipNorm(threshold, "parameter"),
    }
    if (mode := core.choice("gradientNormalization", modes, "None")) is None:
        return None
    context = core.context
    batch_size = (context.batch_size or 1) if context.summed_gradients else 1
    normalization: optim.GradientNormalization = mode(
        core.get("gradientNormalizationThreshold", 1) / batch_size
    )
    if block.kind == "unpenalized":
        core.caveat(
            "DL4J also clips or rescales the changes of batch norm's statistics, and confser does not"
        )
    if len(block.targets) > 1 and getattr(normalization, "per", None) == "parameter":
        core.caveat("peepholes have a gradient norm of their own, not one with the recurrent weights")
    return normalization


def _constraints(core: JavaObject, block: Block) -> Iterator[optim.Constraint]:
    for java in core.children("constraints"):
        if block.key not in java.get("params", ()):
            continue
        java.ignore("epsilon", "dimensions")
        try:
            constraint = java.translated()
            if hasattr(constraint, "axes"):
                constraint = replace(constraint, axes=_axes(java, block))
            yield constraint
        except ConfigError as error:
            core.caveat(f"a constraint is not applied, because of {error}")


def _axes(java: JavaObject, block: Block) -> Sequence[int]:
    # DL4J holds a vector as one row, and gives some kernels trailing axes of size 1.
    rank = len(block.shape)
    stated = java.get("dimensions") or range(1, max(rank, 2))
    axes = [axis - (rank == 1) for axis in stated if 0 <= axis - (rank == 1) < rank]
    if not axes or not block.keeps_axes:
        raise java.error(f"confser lays {block.key!r} out without these axes")
    return axes
