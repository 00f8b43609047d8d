"""Independent answers for the tests of a network's small parts."""

import json

import numpy as np


def recorded(corpus, part):
    """The cases that DL4J answered for one kind of part, each with its Java class's bare name."""
    lines = (corpus / "recorded" / "parts" / f"{part}.jsonl").read_text().splitlines()
    assert lines
    return [(java_name(case["config"]), case) for case in map(json.loads, lines)]


def java_name(config):
    return config["@class"].replace("$", ".").rsplit(".", 1)[-1]


def numeric_gradient(function, x, step=1e-6):
    gradient = np.zeros(x.shape)
    for index in np.ndindex(x.shape):
        nudge = np.zeros(x.shape)
        nudge[index] = step
        gradient[index] = (function(x + nudge) - function(x - nudge)) / (2 * step)
    return gradient
