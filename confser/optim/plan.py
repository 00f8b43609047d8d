"""Which settings each parameter gets."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY
from typing import Any, Literal, NamedTuple

from confser.errors import ConfigError, listing
from confser.optim.constraints import Constraint
from confser.optim.normalization import GradientNormalization
from confser.optim.regularization import Regularization
from confser.optim.selectors import AllOf, InLayer, Parameter, Selector
from confser.optim.updater import Updater
from confser.optim.updaters import Frozen
from confser.serial import Config, register

Inherit = Literal["inherit"]


class Settings(NamedTuple):
    """How one parameter is updated, once the rules are applied.

    Attributes:
        updater: Its updater.
        regularization: Its penalties.
        gradient_normalization: How its gradient is clipped or rescaled, if at all.
        constraints: Its limits.
    """

    updater: Updater
    regularization: Sequence[Regularization]
    gradient_normalization: GradientNormalization | None
    constraints: Sequence[Constraint]

    @property
    def frozen(self) -> bool:
        """Whether the updater is `Frozen`."""
        return isinstance(self.updater, Frozen)

    def takes_norm(self, parameter: Parameter) -> bool:
        """Whether a step sums over the parameter or its gradient."""
        normalization = self.gradient_normalization
        grouped = normalization is not None and normalization.group(parameter) is not None
        return not self.frozen and (grouped or any(hasattr(each, "axes") for each in self.constraints))


class Overrides(Config):
    """Settings that replace earlier ones, apart from those left at "inherit"."""

    _: KW_ONLY
    updater: Updater | Inherit = "inherit"
    regularization: Sequence[Regularization] | Inherit = "inherit"
    gradient_normalization: GradientNormalization | Inherit | None = "inherit"
    constraints: Sequence[Constraint] | Inherit = "inherit"

    def given(self) -> dict[str, Any]:
        """The settings that are not left at "inherit", by name."""
        values = {name: getattr(self, name) for name in Settings._fields}
        return {name: value for name, value in values.items() if value != "inherit"}


@register("confser.Rule")
class Rule(Overrides):
    """Gives other settings to the parameters that a selector picks.

    A setting that is left at "inherit" stays as it was. For each setting, the last rule that matches wins. An
    optimizer refuses a rule that matches no parameter.

    Args:
        selector: Picks the parameters.
        updater: Their updater.
        regularization: Their penalties, in place of the others. `[]` turns penalties off.
        gradient_normalization: How their gradients are clipped or rescaled. None turns that off.
        constraints: Their limits, in place of the others.
        note: Where the rule comes from or what it is for, for tools to show.

    Examples:
        >>> rule = cs.Rule(cs.Role("bias"), updater=cs.Sgd(0.5))
        >>> opt = cs.Optimizer({"weight": np.ones(1), "bias": np.ones(1)}, cs.Sgd(0.25), rules=[rule])
        >>> opt.step({"weight": [1.0], "bias": [1.0]})
        >>> opt.params["weight"], opt.params["bias"]
        (array([0.75]), array([0.5]))
    """

    selector: Selector
    _: KW_ONLY
    note: str = ""


def resolve(
    parameters: Sequence[Parameter], defaults: Settings, rules: Iterable[Rule]
) -> dict[str, Settings]:
    """Each parameter's settings. Equal settings are one object."""
    plan = {parameter.name: defaults for parameter in parameters}
    distinct = {defaults: defaults}
    by_layer = defaultdict(list)
    for parameter in parameters:
        by_layer[parameter.layer].append(parameter)
    for rule in rules:
        layer = _sole_layer(rule.selector)
        candidates = parameters if layer is None else by_layer[layer]
        names = [parameter.name for parameter in candidates if rule.selector.matches(parameter)]
        if not names:
            raise ConfigError(
                f"the rule for {rule.selector!r} matches no parameter; they are "
                + listing(f"{parameter.name} ({parameter.role})" for parameter in parameters)
            )
        replaced = {}
        for key, before in {id(plan[name]): plan[name] for name in names}.items():
            after = before._replace(**rule.given())
            replaced[key] = distinct.setdefault(after, after)
        plan.update({name: replaced[id(plan[name])] for name in names})
    for parameter in parameters:
        if not plan[parameter.name].frozen:
            for constraint in plan[parameter.name].constraints:
                constraint.check(parameter)
    return plan


def _sole_layer(selector: Selector) -> str | None:
    """The layer outside which a selector picks nothing, if that is plain to see."""
    if type(selector) is AllOf:
        return next((layer for layer in map(_sole_layer, selector.selectors) if layer is not None), None)
    return selector.layer if type(selector) is InLayer else None
