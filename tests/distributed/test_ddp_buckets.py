import json
import sys

import pytest

from tests.distributed.launching import finished, started

pytest.importorskip("torch")

from tests.distributed.bucket_runs import CASES


@pytest.fixture(scope="module", params=[3, 4])
def reports(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("buckets")
    command = [sys.executable, "-m", "tests.distributed.bucket_runs", request.param, folder]
    with started(command, GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo") as job:
        result = finished(job)
    assert result.returncode == 0, result.stderr
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(request.param)]


@pytest.mark.parametrize("case", CASES)
def test_a_run_resumed_at_any_step_has_the_bits_and_the_state_of_an_unbroken_one(reports, case):
    assert [report[case] for report in reports] == [{}] * len(reports)


def test_the_weights_alone_are_not_enough(reports):
    assert reports[0]["without"] == ["weights at step 6"]


def test_the_state_of_another_model_changes_nothing(reports):
    assert not any(report["unfit"] for report in reports)


def test_a_rank_that_restores_alone_keeps_the_layout_of_the_others(reports):
    assert all(report["alone"] < 1e-5 for report in reports)
    assert "restore on every rank" in reports[0]["warnings"][0]
