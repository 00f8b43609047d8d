"""The names under which torch's modules are saved, for code that reads them and needs no torch."""

from collections.abc import Mapping
from typing import Any

from confser.checkpoint import nodes, outline

MODULE_ADAPTER, TENSOR_ADAPTER = "torch.Module", "torch.Tensor"
RUNTIME = "@runtime"
"""The key of all that a state dict leaves out."""
ADDED = "added"
"""Among the notes, the key of the weights and submodules that an edit has declared new."""


def notes_among(children: Mapping[Any, nodes.Node]) -> dict[str, Any]:
    return outline(children[nodes.NOTES]) if nodes.NOTES in children else {}


def is_bare(notes: Mapping[str, Any]) -> bool:
    """Of a state dict that another program saved. A checkpoint of release 0.1 has no notes at all."""
    return notes.get(nodes.VERSIONS, {}) is None
