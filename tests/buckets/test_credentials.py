"""Where credentials come from, and that they go nowhere else."""

import os
import signal
import traceback

import pytest

import confser as cs
from tests.buckets import server
from tests.buckets.fixtures import QUICK_RETRIES
from tests.buckets.helpers import same, state


def text_of(error):
    """With all that led to it, also what a traceback leaves out."""
    return "".join(traceback.format_exception(error)) + (
        text_of(error.__context__) if error.__context__ else ""
    )


def test_options_win_over_the_environment_and_travel_with_the_paths(place, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    monkeypatch.setenv("AWS_SESSION_TOKEN", "of-other-keys")
    store = place.store()
    store.save(1, state(1))
    assert same(cs.load(store.latest()), state(1))
    assert same(cs.load(str(store.latest()), storage_options=place.options), state(1))
    with pytest.raises(cs.CheckpointError, match="access is denied"):
        cs.load(str(store.latest()))


def test_the_names_of_s3fs(place, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    endpoint = {"endpoint_url": place.options["endpoint"], "region_name": "us-east-1"}
    options = {"key": server.KEY, "secret": server.SECRET, "client_kwargs": endpoint, "timeout": "20s"}
    cs.save(f"{place.text}/run.h5", state(1), storage_options=options)
    assert place.names() == ["run.h5"]


def test_an_aws_profile(place, monkeypatch, tmp_path):
    keys = f"aws_access_key_id = {server.KEY}\naws_secret_access_key = {server.SECRET}"
    (tmp_path / "credentials").write_text(f"[lab]\n{keys}\n")
    (tmp_path / "config").write_text("[profile lab]\nregion = eu-west-1\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", place.options["endpoint"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    cs.save(f"{place.text}/a.h5", state(1), storage_options={"profile": "lab"})
    with pytest.raises(cs.CheckpointError, match=r"profile \(other\) could not be found"):
        cs.load(f"{place.text}/a.h5", storage_options={"profile": "other"})
    monkeypatch.setenv("AWS_PROFILE", "lab")
    for name in "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY":
        monkeypatch.delenv(name)
    cs.save(f"{place.text}/b.h5", state(1))
    assert place.names() == ["a.h5", "b.h5"]


def test_an_unknown_option_is_named(place):
    options = place.options | {"secret_key_id": "hunter22"}
    with pytest.raises(cs.CheckpointError, match="'secret_key_id' is not valid") as caught:
        cs.Checkpoints(place.text, storage_options=options)
    assert "hunter22" not in text_of(caught.value)


@pytest.mark.parametrize("status", [400, 403, 503, "drop"])
@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
def test_a_failure_is_no_empty_folder_and_shows_no_credentials(place, scheme, status):
    endpoint, secret = place.options["endpoint"], "ZHVtbXktc2VjcmV0"
    options = {
        "s3": place.options | {"session_token": secret},
        "gs": {"base_url": endpoint, "credential_provider": lambda: {"token": secret, "expires_at": None}},
        "az": {"endpoint": endpoint, "account_name": "dummy", "sas_key": f"sv=1&sig={secret}"},
    }[scheme] | {"retry_config": QUICK_RETRIES}
    echo = f"<Error><Code>Nope</Code><Id>{server.KEY}</Id><Token>{secret}</Token></Error>".encode()
    place.proxy.fault = lambda request: status if status == "drop" else (status, echo)
    store = cs.Checkpoints(f"{scheme}://runs/a", storage_options=options)
    for call in store.latest, lambda: store.save(1, state(1)), lambda: cs.load(store.path(1)):
        place.proxy.forget()
        with pytest.raises(cs.CheckpointError, match=f"{scheme}://runs/a.*({status}|out of reach)") as caught:
            call()
        assert place.proxy.requests and not isinstance(caught.value, cs.CorruptCheckpointError)
        assert not any(each in text_of(caught.value) for each in (secret, server.KEY, server.SECRET))


@pytest.mark.parametrize(
    "url",
    [
        "s3://key:hunter22@runs/a",
        "az://runs/a?sig=hunter22",
        "s3:/runs/a",
        "https://hunter22@a/b",
        "s3://",
        r"s3://runs/a\b",
    ],
)
def test_what_only_looks_like_a_url_is_refused(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(cs.CheckpointError, match="URL") as caught:
        cs.Checkpoints(url)
    assert "hunter22" not in str(caught.value) and not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_gets_an_error_and_does_not_hang(place):
    cs.save(place.url / "run.h5", state(1))
    if not (child := os.fork()):
        try:
            signal.alarm(60)
            cs.load(place.url / "run.h5")
        except cs.CheckpointError as error:
            os._exit(0 if "forkserver" in str(error) else 1)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def test_options_that_make_no_request_are_an_ordinary_error(place):
    bare = place.options["endpoint"].removeprefix("http://")
    for wrong in {"endpoint": bare}, {"session_token": "hunter22\n"}:
        with pytest.raises(cs.CheckpointError, match="cannot make the request") as caught:
            cs.Checkpoints(place.text, storage_options=place.options | wrong).latest()
        assert "hunter22" not in text_of(caught.value)
