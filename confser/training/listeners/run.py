"""A run, as listeners and the loop see it."""

from typing import Any, Protocol

from confser.checkpoint import Blueprint, FlatViews
from confser.optim import Optimizer, StateReport


class Run(Protocol):
    """The part of a `Trainer` that is of use while it trains."""

    @property
    def config(self) -> Any: ...

    @property
    def optimizer(self) -> Optimizer: ...

    @property
    def params(self) -> FlatViews: ...

    @property
    def step(self) -> int: ...

    @property
    def epoch(self) -> int: ...

    @property
    def rank(self) -> int: ...

    def blueprint(self) -> Blueprint: ...

    def predict(self, x: Any, features_mask: Any = None) -> Any: ...

    def evaluate(self, x: Any, y: Any = None) -> dict[str, Any]: ...

    def reconfigure(self, **changes: Any) -> StateReport: ...
