"""Translations of updaters, schedules, penalties and constraints; the conversion from sums to means."""

from collections.abc import Callable
from functools import partial
from typing import Any

from confser import optim
from confser.errors import ConfigError
from confser.interop.dl4j.java import BUILT_IN, Context, JavaObject, plain, translates
from confser.interop.dl4j.stand_ins import CompoundSchedule, ScaledSchedule, UnknownSchedule
from confser.optim import Schedule, Updater
from confser.serial import replace

Number = float | Schedule

NEEDS_BATCH_SIZE = (
    "DL4J up to 1.0.0-beta2 gave its updaters the sum of a batch's gradients, and the file does not say how "
    "large its batches were; open the zip with batch_size=N, which for a command is --dl4j batch_size=N"
)
# The power of the gradient that each slot holds.
_SLOT_POWERS = {"velocity": 1, "m": 1, "peak": 1, "v": 2, "v_max": 2, "delta": 2}


def _by(java: JavaObject) -> Any:
    return java.choice("scheduleType", {"ITERATION": "iteration", "EPOCH": "epoch"})


def _curve(cls: Callable[..., Schedule], keys: tuple[str, ...], java: JavaObject) -> Schedule:
    return cls(*(java[key] for key in keys), by=_by(java))


BUILT_IN.update(
    FixedSchedule=plain(optim.FixedSchedule, "value"),
    ExponentialSchedule=partial(_curve, optim.ExponentialSchedule, ("initialValue", "gamma")),
    StepSchedule=partial(_curve, optim.ExponentialSchedule, ("initialValue", "decayRate", "step")),
    InverseSchedule=partial(_curve, optim.InverseSchedule, ("initialValue", "gamma", "power")),
    SigmoidSchedule=partial(_curve, optim.SigmoidSchedule, ("initialValue", "gamma", "stepSize")),
)


@translates("MapSchedule")
def _piecewise(java: JavaObject) -> Schedule:
    java.ignore("allKeysSorted")
    return optim.PiecewiseSchedule({int(key): value for key, value in java["values"].items()}, by=_by(java))


@translates("PolySchedule")
def _polynomial(java: JavaObject) -> Schedule:
    java.caveat("DL4J's PolySchedule rises by mistake, as (1 + k/maxIter)^power, while confser's decays")
    return optim.PolynomialSchedule(java["initialValue"], java["maxIter"], 0, java["power"], by=_by(java))


@translates("CycleSchedule")
def _cycle(java: JavaObject) -> Schedule:
    java.ignore("stepSize", "increment")
    if (java["cycleLength"] - java["annealingLength"]) % 2:
        java.caveat("DL4J's CycleSchedule jumps for one step before it anneals, and confser's does not")
    keys = ("initialLearningRate", "maxLearningRate", "cycleLength", "annealingLength", "annealingDecay")
    return _curve(optim.OneCycleSchedule, keys, java)


@translates("RampSchedule")
def _ramp(java: JavaObject) -> Schedule:
    if java.get("baseSchedule") is None:
        raise java.error("DL4J saves a RampSchedule without its settings")
    return optim.RampSchedule(java.part("baseSchedule"), java["numIter"])


_DECAY, _POWER, _STEPS = "lrPolicyDecayRate", "lrPolicyPower", "lrPolicySteps"
_POLICY_FACTORS: dict[str, Callable[[JavaObject], Schedule]] = {
    "Exponential": lambda java: optim.ExponentialSchedule(1, java[_DECAY]),
    "Inverse": lambda java: optim.InverseSchedule(1, java[_DECAY], java[_POWER]),
    "Step": lambda java: optim.ExponentialSchedule(1, java[_DECAY], java[_STEPS]),
    "Sigmoid": lambda java: optim.SigmoidSchedule(1, java[_DECAY], java[_STEPS]),
    "Poly": lambda java: optim.PolynomialSchedule(1, java["numIterations"], 0, java[_POWER]),
}


@translates("RatePolicy")
def _rate_policy(java: JavaObject) -> Schedule:
    java.ignore(_DECAY, _POWER, _STEPS, "numIterations")
    policy = java["learningRatePolicy"]
    if policy in _POLICY_FACTORS:
        return CompoundSchedule(java["rate"], _POLICY_FACTORS[policy](java), java.context.iteration)
    java.caveat(f"the rate policy {policy!r} is not followed: the rate stays at its saved value")
    return optim.FixedSchedule(java["rate"])


def _number(java: JavaObject, key: str | None, schedule_key: str) -> Number:
    """A number or the schedule that replaces it. One that cannot be read blocks only training."""
    try:
        if key and java.get(schedule_key) is None:
            return float(java[key])
        java.ignore(key or schedule_key)
        schedule: Schedule = java.part(schedule_key)
    except ConfigError as error:
        return UnknownSchedule(java.context.block(error))
    return schedule.value if isinstance(schedule, optim.FixedSchedule) else schedule


def _rate(java: JavaObject) -> Number:
    return _number(java, "learningRate", "learningRateSchedule")


def _moments(cls: Callable[..., Updater], java: JavaObject, **fields: Any) -> Updater:
    return cls(_rate(java), java["beta1"], java["beta2"], **{"epsilon": java["epsilon"]} | fields)


@translates("Nesterovs")
def _nesterovs(java: JavaObject) -> Updater:
    return optim.Nesterovs(_rate(java), _number(java, "momentum", "momentumISchedule"), rate_in_velocity=True)


@translates("AdaGrad")
def _adagrad(java: JavaObject) -> Updater:
    epsilon = java["epsilon"]
    return optim.AdaGrad(_rate(java), epsilon, initial_v=epsilon if java.context.summed_gradients else 1e-6)


@translates("RmsProp")
def _rmsprop(java: JavaObject) -> Updater:
    return optim.RmsProp(_rate(java), java["rmsDecay"], java["epsilon"], initial_v=java["epsilon"])


def _decoupled(cls: Callable[..., optim.Regularization], java: JavaObject) -> optim.Regularization:
    return cls(_number(java, None, "coeff"), scale_by_rate=java["applyLR"])


BUILT_IN.update(
    NoOp=plain(optim.NoOp),
    Sgd=lambda java: optim.Sgd(_rate(java)),
    AdaDelta=lambda java: optim.AdaDelta(1.0, java["rho"], java["epsilon"]),
    Adam=partial(_moments, optim.Adam, epsilon_before_correction=True),
    AMSGrad=partial(_moments, optim.AMSGrad, epsilon_before_correction=True),
    AdaBelief=partial(_moments, optim.AdaBelief, epsilon_before_correction=True),
    AdaMax=partial(_moments, optim.AdaMax, epsilon=1e-32),
    Nadam=partial(_moments, optim.Nadam, variant="uncorrected"),
    L1Regularization=lambda java: optim.L1(_number(java, None, "l1")),
    L2Regularization=lambda java: optim.L2(_number(java, None, "l2")),
    WeightDecay=partial(_decoupled, optim.WeightDecay),
    DecoupledL1=partial(_decoupled, optim.DecoupledL1),
)


def per_example(number: Number, context: Context) -> Number:
    """A rate or coefficient that DL4J divided by the batch size after the updater."""
    if context.batch_size is None:
        return UnknownSchedule(context.block(NEEDS_BATCH_SIZE))
    if isinstance(number, Schedule):
        return ScaledSchedule(number, 1 / context.batch_size)
    return number / context.batch_size


def for_batch_means(updater: Any, context: Context, renormalized: bool) -> tuple[Updater, dict[str, int]]:
    """The updater that does with a batch's mean what this one did with its sum, and each slot's divisor."""
    size = context.batch_size
    if isinstance(updater, optim.NoOp):
        updater = optim.Sgd(1.0)
    rate = per_example(updater.learning_rate, context)
    if size is None or renormalized:
        # A renormalized sum equals the renormalized mean, so only the update is to be divided.
        return replace(updater, learning_rate=rate), {"velocity": size or 1}
    changes: dict[str, Any] = {}
    if isinstance(updater, optim.AdaDelta):
        changes["epsilon"] = updater.epsilon / size**2
    elif not isinstance(updater, optim.Sgd | optim.Nesterovs):
        changes["learning_rate"] = rate
        if not isinstance(updater, optim.AdaMax):
            changes["epsilon"] = updater.epsilon / size
        if isinstance(updater, optim.AdaGrad | optim.RmsProp):
            changes["initial_v"] = updater.initial_v / size**2
    return replace(updater, **changes), {slot: size ** _SLOT_POWERS[slot] for slot in updater.slots}


def _twice(java: JavaObject) -> float:
    java.caveat("DL4J applies a norm constraint twice in each step, and confser once")
    return float(java.get("epsilon", 1e-6))


@translates("MinMaxNormConstraint")
def _min_max_norm(java: JavaObject) -> optim.Constraint:
    if java.get("rate", 1) != 1:
        java.caveat("with a rate, DL4J's MinMaxNorm also rescales weights that are within its limits")
    return optim.MinMaxNorm(java["min"], java["max"], java.get("rate", 1), epsilon=_twice(java))


BUILT_IN.update(
    MaxNormConstraint=lambda java: optim.MaxNorm(java["maxNorm"], epsilon=_twice(java)),
    UnitNormConstraint=plain(optim.UnitNorm),
    NonNegativeConstraint=plain(optim.NonNegative),
)
