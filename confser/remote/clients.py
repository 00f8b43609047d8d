"""Makes obstore's client for a bucket, from the options, the environment and AWS profiles."""

import os
import re
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from confser.errors import CheckpointError, needing_extra

with needing_extra("cloud", "a URL"):
    import obstore.store
    from obstore.exceptions import BaseError

from confser.remote.bucket import Bucket, explained

_VARIABLES = ("AWS_", "GOOGLE_", "AZURE_", "SERVICE_ACCOUNT")
# What s3fs, boto3 and the environment call obstore's options.
_S3_NAMES = {
    "key": "access_key_id",
    "secret": "secret_access_key",
    "anon": "skip_signature",
    "profile_name": "profile",
    **dict.fromkeys(["endpoint_url", "endpoint_url_s3"], "endpoint"),
    **dict.fromkeys(["region_name", "default_region"], "region"),
}
# obstore takes these in `client_options`, and panics at one among the others.
_CLIENT_OPTION = re.compile(
    r"allow_(http|invalid_certificates)|.*timeout|default_(content_type|headers)|http[12]_.*|pool_.*|proxy_.*"
    r"|root_certificate|randomize_addresses|user_agent"
)
_SECRET_NAME = re.compile(r"key|secret|token|password|sas|credential", re.IGNORECASE)
_ENDPOINT = re.compile(r"(?<!metadata_)(?<!msi_)endpoint|base_url", re.IGNORECASE)
_MOST_CLIENTS = 16
_RENEWAL = timedelta(minutes=8)

_buckets: list[tuple[Any, Bucket]] = []


def bucket_for(scheme: str, name: str, options: Mapping[str, Any]) -> Bucket:
    """A client is kept with its connections for as long as what it was made from stays the same."""
    variables = {key: os.environ[key] for key in os.environ if key.startswith(_VARIABLES)}
    wanted = scheme, name, dict(options), variables
    for made_from, bucket in _buckets.copy():
        if made_from == wanted:
            return bucket
    secrets = [
        value
        for key, value in (*options.items(), *variables.items())
        if isinstance(value, str) and _SECRET_NAME.search(str(key))
    ]
    try:
        client = _client(scheme, name, dict(options), variables)
    except (BaseError, ValueError, TypeError) as error:
        problem = explained(error, secrets)
    else:
        _buckets.append((wanted, bucket := Bucket(client, secrets)))
        del _buckets[:-_MOST_CLIENTS]
        return bucket
    raise CheckpointError(f"cannot use {scheme}://{name} with these storage options: {problem}")


def _client(scheme: str, name: str, config: dict[str, Any], variables: Mapping[str, str]) -> Any:
    config = {key.lower(): value for key, value in config.items() if value is not None}
    client_options = dict(config.pop("client_options", {}))
    for key in list(config):
        if _CLIENT_OPTION.fullmatch(short := re.sub("^(aws|google|azure)_", "", key)):
            client_options[short] = config.pop(key)
    retries, provider = config.pop("retry_config", None), config.pop("credential_provider", None)
    if scheme == "s3":
        config = {
            _s3_name(key): value for key, value in {**config.pop("client_kwargs", {}), **config}.items()
        }
        given = {_s3_name(key) for key in variables} | config.keys()
        if "profile" in config or not (provider or given & {"access_key_id", "skip_signature"}):
            provider = _from_profile(config, given) or provider
        if "access_key_id" in config and "secret_access_key" in config and not provider:
            # obstore would sign these keys' requests with the environment's token, which is another's.
            keys = {name: config[name] for name in ("access_key_id", "secret_access_key")}
            keys |= {"token": config.get("session_token", config.get("token")), "expires_at": None}
            provider = keys.copy if "AWS_SESSION_TOKEN" in variables else None
        if "endpoint" in config and "AWS_ENDPOINT_URL_S3" in variables:
            config["aws_endpoint_url_s3"] = config["endpoint"]  # The variable would win otherwise.
    named = {**variables, **config}
    if any(_ENDPOINT.search(key) and str(value).startswith("http://") for key, value in named.items()):
        client_options.setdefault("allow_http", True)
    return obstore.store.from_url(  # type: ignore[call-overload]
        f"{scheme}://{name}",
        config=config,
        client_options=client_options,
        retry_config=retries,
        credential_provider=provider,
    )


def _s3_name(key: str) -> str:
    key = key.lower().removeprefix("aws_")
    return _S3_NAMES.get(key, key)


def _from_profile(config: dict[str, Any], given: set[str]) -> Any:
    """obstore reads no profiles. With none, it finds a machine's or a container's role by itself."""
    with needing_extra("cloud", "an AWS profile"):
        import botocore.exceptions
        import botocore.session
        from obstore.auth.boto3 import Boto3CredentialProvider

    try:
        session = botocore.session.Session(profile=config.pop("profile", None))
        if not (profile := session.get_scoped_config()):
            return None
        for key in "endpoint_url", "region":
            if key in profile and _s3_name(key) not in given:
                config[_s3_name(key)] = profile[key]
        # botocore renews temporary credentials at least ten minutes before they end.
        return None if "access_key_id" in config else Boto3CredentialProvider(session, ttl=_RENEWAL)
    except botocore.exceptions.BotoCoreError as error:
        raise ValueError(str(error)) from None
