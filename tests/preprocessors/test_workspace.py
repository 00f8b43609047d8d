import copy

import numpy as np

from confser.preprocessors import Workspace


def test_memory_is_bounded_by_the_largest_request():
    workspace = Workspace()
    for rows in [*range(50), *range(50, 0, -1)]:
        array = workspace.scope("layer").empty("a", (rows, 3), np.float32)
        assert array.shape == (rows, 3)
        assert array.flags.c_contiguous
    assert workspace.nbytes == 50 * 3 * 4


def test_keys_and_scopes_have_their_own_memory():
    workspace = Workspace()
    array = workspace.empty("a", (4,), np.float32)
    assert np.shares_memory(array, workspace.empty("a", (1, 2), np.float32))
    assert not np.shares_memory(array, workspace.empty("b", (4,), np.float32))
    assert not np.shares_memory(array, workspace.scope("a").empty("a", (4,), np.float32))


def test_a_key_can_change_its_dtype():
    workspace = Workspace()
    workspace.empty("a", (4,), np.float64)
    assert workspace.empty("a", (4,), np.float32).dtype == np.float32


def test_a_copy_starts_empty():
    workspace = Workspace()
    workspace.empty("a", (4,), np.float64)
    assert copy.deepcopy(workspace).nbytes == 0
