"""The Kubernetes API, on the official client. Pods go in and come out as plain JSON."""

import functools
import json
import os
from pathlib import Path
from typing import Any
from urllib.parse import quote

from aioflow.connections.services import require
from aioflow.exceptions import AirflowException, InvalidRequest
from aioflow.hooks.base import BaseHook
from aioflow.hooks.support import (
    connection_or_default,
    extras,
    file_versions,
    forget_client,
    shared_client,
    switch,
    threaded,
)
from aioflow.secrets import masking as secrets

_TIMEOUT = 60
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


class KubernetesError(AirflowException):
    """The API server refused a request. `status` is 0 if it did not answer."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status

    @property
    def is_transient(self) -> bool:
        # A 409 is mostly a lost race, as between two pods for one resource quota.
        return self.status in (0, 409, 429) or self.status >= 500


def client_module(name: str) -> Any:
    return require(f"kubernetes.{name}", "Kubernetes", "kubernetes")


def pod_path(namespace: str, name: str = "") -> str:
    return f"/api/v1/namespaces/{quote(namespace, safe='')}/pods/{quote(name, safe='')}".removesuffix("/")


class KubernetesHook(BaseHook):
    """A client of the Kubernetes API.

    The cluster comes from the arguments, else from the connection's extras `kube_config`, `kube_config_path`,
    `cluster_context`, `in_cluster` and `namespace`, else from the pod that the engine runs in, else from `KUBECONFIG`
    or `~/.kube/config`.
    """

    conn_name_attr = "kubernetes_conn_id"
    default_conn_name = "kubernetes_default"
    conn_type = "kubernetes"

    def __init__(
        self,
        conn_id: str | None = None,
        *,
        kubernetes_conn_id: str | None = default_conn_name,
        cluster_context: str | None = None,
        config_file: str | None = None,
        config_dict: dict[str, Any] | None = None,
        in_cluster: bool | None = None,
        disable_verify_ssl: bool | None = None,
    ) -> None:
        super().__init__()
        self.conn_id = conn_id or kubernetes_conn_id
        self._arguments = {
            "cluster_context": cluster_context,
            "kube_config_path": config_file,
            "kube_config": config_dict,
            "in_cluster": in_cluster,
            "disable_verify_ssl": disable_verify_ssl,
        }

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """The connection's extras under the hook's arguments."""
        extra = extras(connection_or_default(self.conn_id, self.default_conn_name), "kubernetes")
        given = {name: value for name, value in self._arguments.items() if value not in (None, "")}
        if given.keys() & {"kube_config_path", "kube_config"}:
            extra = {name: extra[name] for name in extra.keys() - {"kube_config_path", "kube_config", "in_cluster"}}
        return extra | given

    @property
    def is_in_cluster(self) -> bool:
        configured = self.settings.keys() & {"kube_config_path", "kube_config", "cluster_context"}
        default = not configured and "KUBERNETES_SERVICE_HOST" in os.environ
        return switch("in_cluster", self.settings.get("in_cluster", default))

    def get_namespace(self) -> str | None:
        if "namespace" not in self.settings and self.is_in_cluster and _OWN_NAMESPACE.exists():
            return _OWN_NAMESPACE.read_text().strip()
        return self.settings.get("namespace")

    @functools.cached_property
    def api_client(self) -> Any:
        """The blocking `ApiClient`."""
        files = file_versions(self._config_path().split(os.pathsep))
        return shared_client(("kubernetes", json.dumps(self.settings, default=str), files), self._connect)

    @property
    def core_v1_client(self) -> Any:
        return client_module("client").CoreV1Api(self.api_client)

    def get_conn(self) -> Any:
        return self.api_client

    def _config_path(self) -> str:
        path = self.settings.get("kube_config_path") or os.environ.get("KUBECONFIG") or "~/.kube/config"
        return os.path.expanduser(path)

    def _connect(self) -> tuple[Any, Any]:
        import yaml

        client, config = client_module("client"), client_module("config")
        # The loaders would otherwise change the client's process-wide default, and rewrite the user's file.
        configuration = client.Configuration()
        options = {"context": self.settings.get("cluster_context"), "client_configuration": configuration}
        try:
            if self.is_in_cluster:
                config.load_incluster_config(configuration)
            elif content := self.settings.get("kube_config"):
                content = yaml.safe_load(content) if isinstance(content, str) else content
                secrets.register_fields(content)
                config.load_kube_config_from_dict(content, persist_config=False, **options)
            else:
                config.load_kube_config(self._config_path(), persist_config=False, **options)
        except config.ConfigException as error:
            raise InvalidRequest(
                f"No Kubernetes cluster is configured: {error} Give config_file, in_cluster=True inside a pod, "
                f"or the extra kube_config_path of the connection {self.conn_id!r}."
            ) from None
        if switch("disable_verify_ssl", self.settings.get("disable_verify_ssl", False)):
            configuration.verify_ssl = False
        configuration.retries = 0
        configuration.connection_pool_maxsize = 64
        made = client.ApiClient(configuration)
        return made, made.close

    @threaded
    def request(self, method: str, path: str, body: Any = None, **query: Any) -> bytes:
        """One call of the API. The client's typed methods cannot ask for a log from a given time."""
        client = self.api_client
        try:
            return self._send(client, method, path, body, query)
        except KubernetesError as error:
            if error.status != 401:
                raise
        # A pod can outlast a token. The next one may be in the connection, in a file or with a login plug-in.
        forget_client(client)
        for name in ("settings", "api_client"):
            vars(self).pop(name, None)
        return self._send(self.api_client, method, path, body, query)

    def _send(self, client: Any, method: str, path: str, body: Any, query: dict[str, Any]) -> bytes:
        media = "application/merge-patch+json" if method == "PATCH" else "application/json"
        prepared = client.param_serialize(
            method,
            path,
            query_params=[(name, value) for name, value in query.items() if value is not None],
            header_params={"Accept": "application/json, */*", "Content-Type": media},
            body=body,
            auth_settings=["BearerToken"],
        )
        unreachable = (
            require("urllib3.exceptions", "Kubernetes", "kubernetes").HTTPError,
            client_module("client").ApiException,
        )
        try:
            response = client.call_api(*prepared, _request_timeout=_TIMEOUT)
            content: bytes = response.read()
        except unreachable as error:
            raise KubernetesError(f"The Kubernetes API at {client.configuration.host} failed: {error}") from None
        if response.status >= 300:
            try:
                reason = json.loads(content)["message"]
            except (ValueError, KeyError, TypeError):
                reason = content[:500].decode(errors="replace")
            raise KubernetesError(
                f"Kubernetes answered {response.status} to {method} {path}: {reason}", response.status
            )
        return content

    @threaded
    def exec_in_pod(self, name: str, namespace: str, container: str, command: list[str]) -> bytes:
        """Run a command in a container, and give its standard output."""
        client = client_module("client")
        # `stream` patches the client that it is given, which would divert other threads' requests.
        with client.ApiClient(self.api_client.configuration) as own:
            try:
                session = client_module("stream").stream(
                    client.CoreV1Api(own).connect_get_namespaced_pod_exec,
                    name,
                    namespace,
                    container=container,
                    command=command,
                    stdout=True,
                    stderr=True,
                    binary=True,
                    _preload_content=False,
                )
            except client.ApiException as error:
                raise KubernetesError(f"A command could not be run in pod {name}: {error.reason}") from None
            try:
                session.run_forever(timeout=_TIMEOUT)
                output, errors, verdict = (session.read_channel(channel, timeout=0) for channel in (1, 2, 3))
            finally:
                session.close()
        # Without the final status message, the output may be cut short.
        if not verdict or json.loads(verdict).get("status") != "Success":
            raise KubernetesError(f"A command failed in pod {name}: {errors or verdict or 'the stream broke'!r}")
        return bytes(output or b"")

    @threaded
    def get_pod(self, name: str, namespace: str) -> Any:
        """The pod as the client's `V1Pod`."""
        return self.core_v1_client.read_namespaced_pod(name, namespace, _request_timeout=_TIMEOUT)

    @threaded
    def test_connection(self) -> tuple[bool, str]:
        try:
            self.request("GET", "/api")
        except Exception as error:
            return False, secrets.mask(str(error))
        return True, "Connection successfully tested"
