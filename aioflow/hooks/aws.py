"""Turns an AWS connection into a boto3 session."""

import functools
import json
import os
from typing import Any

from aioflow.connections.services import flag, require
from aioflow.exceptions import InvalidRequest
from aioflow.hooks.base import BaseHook
from aioflow.hooks.support import connection_or_default, extras, file_versions, shared_client
from aioflow.model.settings.connection import Connection
from aioflow.secrets import masking as secrets

# Each would choose other credentials than boto3's own search finds.
_UNSUPPORTED = ("s3_config_file", "session_kwargs", "aws_iam_role")
_POOL_SIZE = 32
_FILES = {"AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials", "AWS_CONFIG_FILE": "~/.aws/config"}
DEFAULT_REGIONS = ("us-east-1", "aws-global")


class AwsBaseHook(BaseHook):
    """A boto3 session from a connection, whose login and password are the key.

    The extras are `region_name`, `endpoint_url`, `verify`, `aws_session_token`, `profile_name`, `role_arn`,
    `assume_role_kwargs`, `config_kwargs` and `service_config`. A role is assumed at Amazon's STS, unless
    `service_config` has `{"sts": {"endpoint_url": ...}}`. SAML and web-identity roles are not supported.

    If `aws_default` is not defined, or `aws_conn_id` is None, boto3 looks for credentials itself. Unlike in Airflow,
    any other undefined id is an error.
    """

    conn_name_attr = "aws_conn_id"
    default_conn_name = "aws_default"
    conn_type = "aws"

    def __init__(
        self,
        aws_conn_id: str | None = default_conn_name,
        verify: bool | str | None = None,
        region_name: str | None = None,
        client_type: str | None = None,
        config: Any = None,
    ) -> None:
        super().__init__()
        self.aws_conn_id = aws_conn_id
        self.verify = verify
        self.region_name = region_name
        self.client_type = client_type
        self.config = config

    @functools.cached_property
    def connection(self) -> Connection:
        return connection_or_default(self.aws_conn_id, self.default_conn_name)

    @functools.cached_property
    def conn(self) -> Any:
        """The blocking boto3 client."""
        return self._shared("client")

    @functools.cached_property
    def resource(self) -> Any:
        return self._shared("resource")

    @property
    def conn_region_name(self) -> str:
        return str(self.conn.meta.region_name)

    def get_conn(self) -> Any:
        return self.conn

    def get_credentials(self, region_name: str | None = None) -> Any:
        found = self.get_session(region_name).get_credentials()
        if found is None:
            raise require("botocore.exceptions", "AWS", "s3").NoCredentialsError()
        frozen = found.get_frozen_credentials()
        secrets.register(frozen.secret_key)
        secrets.register(frozen.token)
        return frozen

    def s3fs_options(self) -> dict[str, Any]:
        """The same credentials and endpoint, as s3fs takes them."""
        client = self._client_options("s3")
        if client["config"].signature_version is require("botocore", "AWS", "s3").UNSIGNED:
            keys: dict[str, Any] = {"anon": True}
        else:
            found = self.get_credentials()
            keys = {"key": found.access_key, "secret": found.secret_key, "token": found.token}
        place = {"verify": client["verify"]}
        # s3fs names the region when it makes a bucket, and S3 refuses the name of its default one there.
        if self.conn_region_name not in DEFAULT_REGIONS:
            place["region_name"] = self.conn_region_name
        return {**keys, "endpoint_url": client["endpoint_url"], "client_kwargs": place}

    def get_session(self, region_name: str | None = None) -> Any:
        connection, extra = self.connection, extras(self.connection, "aws")
        method = extra.get("assume_role_method", "assume_role")
        if unsupported := [name for name in _UNSUPPORTED if name in extra] + [method] * (method != "assume_role"):
            raise InvalidRequest(
                f"The connection {connection.conn_id!r} uses {unsupported[0]}, which is not supported. "
                "Use a key as login and password, profile_name, role_arn, or boto3's own environment variables."
            )
        boto3 = require("boto3", "AWS", "s3")
        region = region_name or self.region_name or extra.get("region_name")
        session = boto3.Session(
            aws_access_key_id=connection.login or extra.get("aws_access_key_id"),
            aws_secret_access_key=connection.password or extra.get("aws_secret_access_key"),
            aws_session_token=extra.get("aws_session_token"),
            profile_name=extra.get("profile_name"),
            region_name=region,
        )
        if "role_arn" in extra:
            return boto3.Session(botocore_session=self._assume_role(session, extra), region_name=region)
        return session

    def _assume_role(self, source: Any, extra: dict[str, Any]) -> Any:
        """A role's credentials last an hour and the client as long as the engine, so they must renew themselves."""
        from botocore import credentials, session

        # The connection's general endpoint is that of its store, such as an S3 gateway, which has no STS.
        options = self._client_options("sts") | {"endpoint_url": _service_endpoint(extra, "sts")}
        fetcher = credentials.AssumeRoleCredentialFetcher(
            client_creator=lambda service, **keys: source.client(service, **keys, **options),
            source_credentials=source.get_credentials(),
            role_arn=extra["role_arn"],
            extra_args=extra.get("assume_role_kwargs"),
        )
        provider = credentials.CredentialProvider()
        provider.load = lambda: credentials.DeferredRefreshableCredentials(fetcher.fetch_credentials, "assume-role")
        assumed = session.Session()
        assumed.register_component("credential_provider", credentials.CredentialResolver([provider]))
        return assumed

    def _client_options(self, service: str | None) -> dict[str, Any]:
        botocore = require("botocore", "AWS", "s3")
        config_class = require("botocore.config", "AWS", "s3").Config
        extra = extras(self.connection, "aws")
        config = extra.get("config_kwargs", {}) if self.config is None else self.config
        if isinstance(config, dict):
            unsigned = {"signature_version": botocore.UNSIGNED} if config.get("signature_version") == "unsigned" else {}
            config = config_class(**config | unsigned)
        verify = extra.get("verify") if self.verify is None else self.verify
        endpoint = _service_endpoint(extra, service)
        return {
            "endpoint_url": endpoint or extra.get("endpoint_url") or extra.get("host") or self._host_as_endpoint(),
            "verify": flag(verify),
            "config": config_class(max_pool_connections=_POOL_SIZE).merge(config),
        }

    def _host_as_endpoint(self) -> str | None:
        """Ignoring a host that is a URL would send the keys of a private store to Amazon."""
        host, port = self.connection.host, self.connection.port
        if not host or "://" not in host:
            return None
        return f"{host}:{port}" if port else host

    def _shared(self, kind: str) -> Any:
        def make() -> tuple[Any, Any]:
            made = getattr(self.get_session(), kind)(self.client_type, **self._client_options(self.client_type))
            return made, (made if kind == "client" else made.meta.client).close

        config = self.config if isinstance(self.config, dict | None) else vars(self.config)
        settings = (kind, self.client_type, self.connection.to_json(), self.verify, self.region_name)
        # boto3 reads keys from these once, so renewed ones need a new client.
        variables = tuple((name, os.environ[name]) for name in os.environ if name.startswith("AWS_"))
        files = file_versions(os.environ.get(name, default) for name, default in _FILES.items())
        return shared_client((*settings, json.dumps(config, default=repr), variables, files), make)


def _service_endpoint(extra: dict[str, Any], service: str | None) -> Any:
    return extra.get("service_config", {}).get(service, {}).get("endpoint_url")
