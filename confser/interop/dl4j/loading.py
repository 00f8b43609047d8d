"""From a DL4J file to a run."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, NamedTuple

import numpy as np

from confser.errors import CheckpointError, ConfigError, ConfserWarning, CorruptCheckpointError, Remedy
from confser.interop.dl4j import files, state, training
from confser.interop.dl4j.files import COEFFICIENTS, STATE, File, ModelFile, open_model
from confser.interop.dl4j.java import BUILT_IN, REGISTERED, Context, PlacedError
from confser.interop.dl4j.layouts import Block, blocks_of
from confser.interop.dl4j.parameters import Stored, stored_parameters
from confser.interop.dl4j.reports import ImportReport
from confser.interop.dl4j.stand_ins import AlongFirstAxis
from confser.interop.dl4j.streams import OLD_MODES, Normalizers
from confser.interop.dl4j.structure import Structure
from confser.interop.dl4j.topology import Topology, read_topology
from confser.nn import Network, ParameterSpec
from confser.optim.layout import MASTER
from confser.preprocessors import ImageScaling, InputType, Normalizer
from confser.preprocessors.workspace import Array
from confser.training import Trainer, TrainerConfig, TrainingConfig

Conv1DRelease = Literal["beta7", "M1"] | None

_READ_ENTRIES = (files.CONFIGURATION, COEFFICIENTS, STATE, files.NORMALIZERS, files.NO_PARAMETERS)
_DTYPES = {"HALF": np.float16, "FLOAT": np.float32, "DOUBLE": np.float64, "BFLOAT16": np.float32}
_COLUMNS_AT_ONCE = 128


class _Import(NamedTuple):
    """All that can be known without reading the arrays."""

    config: TrainerConfig
    context: Context
    specs: Sequence[ParameterSpec]
    parameters: list[Stored]
    places: list[state.Place]


def load(
    file: File,
    *,
    batch_size: int | None = None,
    input_types: Mapping[str, InputType] | None = None,
    conv1d_release: Conv1DRelease = None,
    ignore_keys: Collection[str] = (),
    encoding: str | None = None,
) -> Trainer:
    """Import a DL4J model as a `Trainer`, with its weights, updater state, counters and normalizer.

    The arguments after `file` supply what some files leave out. An error says when one is needed. It warns if
    predictions will differ from DL4J's, and [`report`][confser.interop.dl4j.report] says all that it did.

    Args:
        file: A zip of `ModelSerializer`, or a bare `configuration.json`, which gives an untrained run. It is
            a path, a URL or a file opened with `"rb"`.
        batch_size: The one that the model was trained with. A file up to 1.0.0-beta2 needs it to train again.
        input_types: The type of each input by its name, where no layer shows its size.
        conv1d_release: The release that wrote its 1D convolutions, whose weights changed their order.
        ignore_keys: Keys of the JSON that confser does not know, and that you know to have no effect.
        encoding: That of the JSON, if it is not UTF-8.

    Returns:
        The run, ready to predict, train or be saved.

    Raises:
        ConfigError: The configuration has a class or a key that confser does not know, or lacks a fact.
        CheckpointError: The file is damaged, or is no DL4J model.
        OSError: The file cannot be opened.

    Examples:
        >>> import json
        >>> from confser.interop import dl4j
        >>> layer = {"nin": 4, "nout": 2, "activationFn": {"TanH": {}}, "lossFn": {"MSE": {}}}
        >>> with open("configuration.json", "w") as file:  # As DL4J's toJson writes it, but shorter.
        ...     json.dump({"confs": [{"layer": {"output": layer}}]}, file)
        >>> run = dl4j.load("configuration.json")
        >>> run.predict(np.ones((1, 4))).shape
        (1, 2)
    """
    with open_model(file) as model:
        found = _translate(
            model, Context(batch_size, conv1d_release, ignore_keys, encoding), input_types or {}
        )
        if found.context.has_weights:
            run = _filled(model, found)
        else:
            run = Trainer(found.config.model, found.config.training)
    run.optimizer.iteration, run.optimizer.epoch = found.context.iteration, found.context.epoch
    if caveats := found.context.prediction_caveats.lines():
        warnings.warn(
            f"{model.name} will not predict as in DL4J: {'; '.join(caveats)}", ConfserWarning, stacklevel=2
        )
    return run


def read_config(
    file: File,
    *,
    batch_size: int | None = None,
    input_types: Mapping[str, InputType] | None = None,
    conv1d_release: Conv1DRelease = None,
    ignore_keys: Collection[str] = (),
    encoding: str | None = None,
) -> TrainerConfig:
    """Translate a DL4J model's configuration, and read no weights.

    It takes the arguments of [`load`][confser.interop.dl4j.load], and raises the same errors.

    Returns:
        The run's `model` and `training` configs.

    Examples:
        >>> import json
        >>> from confser.interop import dl4j
        >>> layer = {"nin": 4, "nout": 2, "activationFn": {"TanH": {}}, "lossFn": {"MSE": {}}}
        >>> with open("configuration.json", "w") as file:  # As DL4J's toJson writes it, but shorter.
        ...     json.dump({"confs": [{"layer": {"output": layer}}]}, file)
        >>> type(dl4j.read_config("configuration.json").model).__name__
        'Sequential'
    """
    with open_model(file) as model:
        return _translate(
            model, Context(batch_size, conv1d_release, ignore_keys, encoding), input_types or {}
        ).config


def read_weights(
    file: File, *, conv1d_release: Conv1DRelease = None, encoding: str | None = None
) -> dict[str, Array]:
    """Read a model's parameters in confser's names and layouts, even if confser cannot run its layers.

    Args:
        file: A zip of `ModelSerializer`: a path, a URL or a file opened with `"rb"`.
        conv1d_release: As for [`load`][confser.interop.dl4j.load].
        encoding: As for `load`.

    Returns:
        The arrays under names such as `"layer0/weight"`. From the first to the last layer whose layout is
            unknown, the values come flat, under that first layer's name and `"/flat"`.

    Raises:
        ConfigError: The configuration cannot be read.
        CheckpointError: The file is damaged, or has no weights.
        OSError: The file cannot be opened.
    """
    with open_model(file) as model:
        topology = _topology(model, Context(conv1d_release=conv1d_release, encoding=encoding, surveying=True))
        layouts = _layouts(topology, model.header(COEFFICIENTS).length)
        unknown = [index for index, (_, blocks) in enumerate(layouts) if blocks is None]
        if unknown:
            layouts[unknown[0] : unknown[-1] + 1] = [(layouts[unknown[0]][0], None)]
        length = sum(block.size for _, blocks in layouts for block in blocks or ())
        rest = max(model.header(COEFFICIENTS).length - length, 0) if unknown else 0
        model.require_length(COEFFICIENTS, length + rest)
        values = model.values(COEFFICIENTS)
    weights, offset = {}, 0
    for layer, blocks in layouts:
        for block in [Block("", (rest,), "flat")] if blocks is None else blocks:
            for name, array in block.converted(values[offset : offset + block.size]).items():
                weights[f"{layer}/{name}"] = array.astype(values.dtype, copy=False)
            offset += block.size
    return weights


def _layouts(topology: Topology, length: int) -> list[tuple[str, Sequence[Block] | None]]:
    """The blocks of each entry that may have some of the `length` values. None where they are unknown."""
    layers = {entry.name: blocks_of(entry.java) for entry in topology.entries if entry.conf}
    # A vertex that confser does not know, such as attention, may own values that no layer claims.
    unclaimed = length > sum(block.size for blocks in layers.values() for block in blocks or ())
    return [
        (entry.name, layers.get(entry.name))
        for entry in topology.entries
        if entry.conf or (unclaimed and entry.java.lookup(REGISTERED, BUILT_IN) is None)
    ]


def _topology(model: ModelFile, context: Context) -> Topology:
    if context.conv1d_release not in (None, "beta7", "M1"):
        raise ConfigError(f'conv1d_release: {context.conv1d_release!r} is neither "beta7" nor "M1"')
    if model.entries and files.NO_PARAMETERS not in model.entries:
        header = model.header(COEFFICIENTS)
        if header.early:
            raise CheckpointError(
                f"{model.name} is too old: it is from before DL4J 0.4.0. "
                f"dl4j.read_array takes its {COEFFICIENTS}, once that is unzipped"
            )
        context.has_weights = True
        context.flat_coefficients = len(header.shape) == 1
        context.epsilon_in_variance = header.mode in OLD_MODES
    return read_topology(model.config(context.encoding), context)


def _translate(model: ModelFile, context: Context, input_types: Mapping[str, InputType]) -> _Import:
    """A first pass goes past unknown keys, so that the error of the second can list them all."""
    survey = context.survey()
    try:
        found = _translate_once(model, survey, input_types)
        if not survey.unknown_keys:
            return found
    except (ConfigError, CheckpointError):
        if not survey.unknown_keys:
            raise
    context.unknown_keys = survey.unknown_keys
    return _translate_once(model, context, input_types)


def _translate_once(model: ModelFile, context: Context, input_types: Mapping[str, InputType]) -> _Import:
    size = context.batch_size
    if size is not None and (isinstance(size, bool) or not isinstance(size, int | np.integer) or size < 1):
        raise ConfigError(f"batch_size: {size!r} is not a whole number from 1")
    topology = _topology(model, context)
    fields = training.run_fields(topology)
    if size is not None:
        fields["batch_size"] = context.batch_size = int(size)
    if fields.get("reduction") == "sum":
        context.batch_size = 1
    if context.summed_gradients and context.batch_size:
        context.steps.add(
            f"settings and state for sums of {context.batch_size} gradients became those for means"
        )
    try:
        structure = Structure(topology, input_types)
    except PlacedError as error:
        if not context.has_weights:
            raise
        hint = "dl4j.read_weights gives the weights of a model that cannot run"
        raise error.at("", remedy=Remedy("dl4j.read_weights", hint)) from error.__cause__
    parameters = stored_parameters(topology)
    if context.has_weights:
        model.require_length(COEFFICIENTS, sum(stored.block.size for stored in parameters))
        dtype = model.header(COEFFICIENTS).dtype
    else:
        dtype = np.dtype(topology.top.choice("dataType", _DTYPES, "FLOAT"))
        context.caveats.add("the file holds no weights, so they are drawn afresh")
    specs = Network(structure.model({}), dtype).parameters
    plan = {name: stored.settings for stored in parameters for name in stored.names}
    settings, layers = training.hoisted(specs, plan)
    fields |= settings | {"initializers": training.initializers(specs, parameters), "dtype": dtype}
    fields["normalizer"], fields["label_normalizer"] = _normalizers(model, topology, structure)
    places = _state_places(model, topology, parameters)
    for entry in model.entries:
        if entry not in _READ_ENTRIES:
            findings = context.prediction_caveats if entry == "preprocessor.bin" else context.steps
            findings.add(f"the entry {entry!r} was skipped: confser never decodes Java objects")
    sections = (context.steps, context.caveats, context.blockers, context.prediction_caveats)
    fields["listeners"] = [*TrainingConfig.listeners, ImportReport(*(found.lines() for found in sections))]
    losses = structure.losses
    config = TrainingConfig(losses[0] if len(losses) == 1 else losses, **fields)
    return _Import(TrainerConfig(structure.model(layers), config), context, specs, parameters, places)


def _normalizers(model: ModelFile, topology: Topology, structure: Structure) -> Normalizers:
    findings = topology.top.context.prediction_caveats
    try:
        normalizers = model.normalizers()
    except CorruptCheckpointError:
        raise
    except (CheckpointError, ConfigError) as error:
        findings.add(f"the data must be normalized by hand, because {error}")
        return Normalizers()
    features, labels = (
        [structure.types[name] for name in names] for names in (topology.inputs, structure.outputs)
    )
    return Normalizers(_as_applied(normalizers.features, features), _as_applied(normalizers.labels, labels))


def _as_applied(
    found: Normalizer | list[Normalizer] | None, types: Sequence[InputType]
) -> Normalizer | list[Normalizer] | None:
    if found is None or isinstance(found, ImageScaling) or all(kind.feature_axis == 1 for kind in types):
        return found
    return [AlongFirstAxis(one) for one in found] if isinstance(found, list) else AlongFirstAxis(found)


def _state_places(model: ModelFile, topology: Topology, parameters: list[Stored]) -> list[state.Place]:
    context, length = topology.top.context, state.state_length(parameters)
    if not context.has_weights:
        return []
    if "iterationCount" not in topology.top.fields:
        context.caveats.add("the file has no step count, so schedules and bias correction start from step 0")
    if any(stored.slots is None for stored in parameters):
        context.caveats.add("the updater state is not read, because an unknown updater hides its layout")
        return []
    if not model.has(STATE):
        if length:
            context.caveats.add("the file has no updater state that can be read, so that starts afresh")
        return []
    model.require_length(STATE, length)
    if topology.state_order is None:
        return list(state.places_in_blocks(parameters))
    context.steps.add("the updater state was read parameter by parameter, as it lay before 0.9.0")
    if any("velocity" in (stored.slots or ()) for stored in parameters):
        context.caveats.add("DL4J up to 0.8.0 saved Nesterovs' velocity as it was after a run's first step")
    return list(state.places_by_parameter(parameters, topology.state_order))


def _filled(model: ModelFile, found: _Import) -> Trainer:
    stored_names = {name for stored in found.parameters for name in stored.names}
    blanks = {
        spec.name: np.zeros(spec.shape, spec.dtype) for spec in found.specs if spec.name in stored_names
    }
    # Inflating takes most of the time, and lets other threads run.
    with ThreadPoolExecutor(2) as pool:
        coefficients = pool.submit(model.values, COEFFICIENTS)
        slots = pool.submit(model.values, STATE) if found.places else None
        run = Trainer(found.config.model, found.config.training, params=blanks)
        for stored in found.parameters:
            for name, values in _cut(stored, coefficients.result(), stored.offset, run).items():
                _copy(values, run.params[name], name)
                if MASTER in run.optimizer.state[name]:
                    run.optimizer.state[name][MASTER] = run.params[name]
    for stored, start, stride in found.places:
        assert slots is not None and stored.slots is not None
        for index, (slot, divisor) in enumerate(stored.slots.items()):
            for name, values in _cut(stored, slots.result(), start + index * stride, run).items():
                if (target := run.optimizer.state[name].get(slot)) is not None:
                    _copy(values, target, name)
                    if divisor != 1:
                        target /= divisor
    return run


def _cut(stored: Stored, flat: Array, start: int, run: Trainer) -> dict[str, Array]:
    """The block's values, for those of its parameters that the run has."""
    arrays = stored.block.converted(flat[start : start + stored.block.size]).values()
    return {name: values for name, values in zip(stored.names, arrays, strict=True) if name in run.params}


def _copy(values: Array, target: Any, name: str) -> None:
    if values.shape != target.shape:
        raise ConfigError(f"{name!r} is stored with shape {values.shape}, but its layer needs {target.shape}")
    if values.ndim != 2 or values.flags.c_contiguous:
        target[...] = values
        return
    # Transposing a large matrix in strips keeps both sides in the cache.
    for start in range(0, values.shape[1], _COLUMNS_AT_ONCE):
        columns = slice(start, start + _COLUMNS_AT_ONCE)
        target[:, columns] = values[:, columns]
