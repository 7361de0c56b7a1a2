"""Runs a task as a Kubernetes pod."""

import json
from collections.abc import Container, Sequence
from contextlib import nullcontext
from enum import StrEnum
from functools import cached_property
from typing import Any

from aioflow.exceptions import AirflowSkipException, DagDefinitionError
from aioflow.hooks.kubernetes import KubernetesHook
from aioflow.hooks.support import threaded
from aioflow.model.host import overridable
from aioflow.model.operator import BaseOperator
from aioflow.model.runtime.context import Context, instance_of
from aioflow.model.runtime.invoke import call
from aioflow.model.templates.provider_guards import names_a_shell
from aioflow.operators._pod_manifest import Secret, build_pod, plain, variables
from aioflow.operators._pod_run import MAIN_ANNOTATION, STORE_LABEL, PodRun

__all__ = ["KubernetesPodOperator", "OnFinishAction", "Secret"]


class OnFinishAction(StrEnum):
    DELETE_POD = "delete_pod"
    DELETE_SUCCEEDED_POD = "delete_succeeded_pod"
    DELETE_ACTIVE_POD = "delete_active_pod"
    KEEP_POD = "keep_pod"


class KubernetesPodOperator(BaseOperator):
    """Creates a pod, copies its log, and ends as its first container does. A later try finds a pod that runs on.

    It needs the `kubernetes` extra, and the rights to create, get, list, patch and delete `pods`, with `pods/log`,
    `pods/exec` for XCom and `events` for `log_events_on_failure`. `KubernetesHook` says how it finds the cluster.

    - The arguments win over `full_pod_spec`, and that over the pod template. Parts may be models or dicts.
    - The status and the log are read every `poll_interval` seconds. A failing API is retried for five minutes.
    - With `do_xcom_push`, the result is the JSON in `/airflow/xcom/return.json`, read through a sidecar whose image is
      the connection's `xcom_sidecar_container_image`.
    - A cancel or a timeout deletes the pod. After a restart of the engine the pod is found again, at no cost in
      retries, unless `reattach_on_restart` is off. A restored backup takes over the original's pods.
    - A pod is left behind if its run is cancelled before it is found again: bound it with `active_deadline_seconds`. A
      crash between its clean-up and the task's commit runs it again.
    - Untrusted text is guarded only if `cmds` or `arguments` names a shell. Otherwise pass it in `env_vars`.

    `callbacks`, `progress_callback`, `log_formatter` and Airflow 1.10's dict forms are not supported. It is tested on a
    real API server, with a stand-in for the kubelet.
    """

    template_fields: Sequence[str] = (
        *("image", "name", "namespace", "hostname", "cmds", "arguments", "env_vars", "env_from", "configmaps"),
        *("labels", "annotations", "node_selector", "container_resources", "volumes", "volume_mounts"),
        *("pod_template_file", "pod_template_dict", "base_container_name"),
        *("kubernetes_conn_id", "config_file", "cluster_context"),
    )
    # In every dialect: running again only follows the same pod, while failing the try would leave that pod to nobody.
    on_interrupt: str | None = "rerun"

    def __init__(
        self,
        *,
        kubernetes_conn_id: str | None = KubernetesHook.default_conn_name,
        namespace: str | None = None,
        image: str | None = None,
        name: str | None = None,
        random_name_suffix: bool = True,
        cmds: Sequence[str] | None = None,
        arguments: Sequence[str] | None = None,
        ports: Sequence[Any] | None = None,
        volume_mounts: Sequence[Any] | None = None,
        volumes: Sequence[Any] | None = None,
        env_vars: Any = None,
        env_from: Sequence[Any] | None = None,
        configmaps: Sequence[str] | None = None,
        pod_runtime_info_envs: Sequence[Any] | None = None,
        secrets: Sequence[Secret] | None = None,
        in_cluster: bool | None = None,
        cluster_context: str | None = None,
        config_file: str | None = None,
        labels: dict[str, str] | None = None,
        annotations: dict[str, str] | None = None,
        image_pull_policy: str | None = None,
        image_pull_secrets: Any = None,
        container_resources: Any = None,
        affinity: Any = None,
        node_selector: dict[str, str] | None = None,
        tolerations: Sequence[Any] | None = None,
        runtime_class_name: str | None = None,
        priority_class_name: str | None = None,
        schedulername: str | None = None,
        service_account_name: str | None = None,
        automount_service_account_token: bool | None = None,
        security_context: Any = None,
        container_security_context: Any = None,
        hostnetwork: bool = False,
        host_aliases: Sequence[Any] | None = None,
        hostname: str | None = None,
        subdomain: str | None = None,
        dnspolicy: str | None = None,
        dns_config: Any = None,
        init_containers: Sequence[Any] | None = None,
        base_container_name: str | None = None,
        termination_grace_period: int | None = None,
        termination_message_policy: str | None = None,
        active_deadline_seconds: int | None = None,
        full_pod_spec: Any = None,
        pod_template_file: str | None = None,
        pod_template_dict: dict[str, Any] | None = None,
        reattach_on_restart: bool = True,
        startup_timeout_seconds: float = 120,
        schedule_timeout_seconds: float | None = None,
        poll_interval: float = 2,
        startup_check_interval_seconds: float | None = None,
        deferrable: bool = False,
        get_logs: bool = True,
        container_logs: str | Sequence[str] | bool | None = None,
        init_container_logs: str | Sequence[str] | bool | None = None,
        log_events_on_failure: bool = False,
        log_pod_spec_on_failure: bool = False,
        do_xcom_push: bool = False,
        skip_on_exit_code: int | Container[int] | None = None,
        on_finish_action: str = "delete_pod",
        on_kill_action: str = "delete_pod",
        is_delete_operator_pod: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(do_xcom_push=do_xcom_push, **kwargs)
        if is_delete_operator_pod is not None:
            on_finish_action = "delete_pod" if is_delete_operator_pod else "keep_pod"
        self._choose("on_finish_action", on_finish_action, list(OnFinishAction))
        self._choose("on_kill_action", on_kill_action, ["delete_pod", "keep_pod"])
        if isinstance(configmaps, str) and "{" not in configmaps:
            raise DagDefinitionError(f"Task {self.task_id!r} has configmaps={configmaps!r}. Give a list of names.")
        if poll_interval <= 0:
            raise DagDefinitionError(f"Task {self.task_id!r} has poll_interval={poll_interval}. Give seconds above 0.")
        self.kubernetes_conn_id = kubernetes_conn_id
        self.namespace = namespace
        self.image = image
        self.name = name
        self.random_name_suffix = random_name_suffix
        self.cmds = cmds or []
        self.arguments = arguments or []
        self.ports = ports
        self.volume_mounts = plain(volume_mounts or [])
        self.volumes = plain(volumes or [])
        self.env_vars = plain(variables(env_vars or []))
        self.env_from = plain(env_from or [])
        self.configmaps = configmaps
        self.pod_runtime_info_envs = pod_runtime_info_envs
        self.secrets = list(secrets or ())
        self.in_cluster = in_cluster
        self.cluster_context = cluster_context
        self.config_file = config_file
        self.labels = labels or {}
        self.annotations = annotations or {}
        self.image_pull_policy = image_pull_policy
        self.image_pull_secrets = image_pull_secrets
        self.container_resources = plain(container_resources)
        self.affinity = affinity
        self.node_selector = node_selector
        self.tolerations = tolerations
        self.runtime_class_name = runtime_class_name
        self.priority_class_name = priority_class_name
        self.schedulername = schedulername
        self.service_account_name = service_account_name
        self.automount_service_account_token = automount_service_account_token
        self.security_context = security_context
        self.container_security_context = container_security_context
        self.hostnetwork = hostnetwork
        self.host_aliases = host_aliases
        self.hostname = hostname
        self.subdomain = subdomain
        self.dnspolicy = dnspolicy
        self.dns_config = dns_config
        self.init_containers = init_containers
        self.base_container_name = base_container_name
        self.termination_grace_period = termination_grace_period
        self.termination_message_policy = termination_message_policy
        self.active_deadline_seconds = active_deadline_seconds
        self.full_pod_spec = full_pod_spec
        self.pod_template_file = pod_template_file
        self.pod_template_dict = pod_template_dict
        self.reattach_on_restart = reattach_on_restart
        self.startup_timeout_seconds = startup_timeout_seconds
        self.schedule_timeout_seconds = schedule_timeout_seconds
        self.poll_interval = min(poll_interval, startup_check_interval_seconds or poll_interval)
        self.deferrable = deferrable
        self.get_logs = get_logs
        self.container_logs = container_logs
        self.init_container_logs = init_container_logs
        self.log_events_on_failure = log_events_on_failure
        self.log_pod_spec_on_failure = log_pod_spec_on_failure
        self.skip_on_exit_code = [skip_on_exit_code] if isinstance(skip_on_exit_code, int) else skip_on_exit_code or ()
        self.on_finish_action = on_finish_action
        self.on_kill_action = on_kill_action
        if not reattach_on_restart:
            vars(self).setdefault("on_interrupt", None)
        if names_a_shell(cmds, arguments):
            self.template_guards = {**self.template_guards, "cmds": "shell", "arguments": "shell"}

    def _choose(self, name: str, value: str, choices: Sequence[str]) -> None:
        if value not in choices:
            raise DagDefinitionError(f"Task {self.task_id!r} has {name}={value!r}. Use one of {', '.join(choices)}.")

    @cached_property
    def hook(self) -> KubernetesHook:
        return KubernetesHook(
            kubernetes_conn_id=self.kubernetes_conn_id,
            in_cluster=self.in_cluster,
            config_file=self.config_file,
            cluster_context=self.cluster_context,
        )

    @threaded
    def build_pod_request_obj(self, context: Context) -> Any:
        """The `V1Pod` to create. A subclass may change it."""
        return build_pod(self, instance_of(context))

    @overridable
    async def execute(self, context: Context) -> Any:
        ti = instance_of(context)
        manifest = plain(await call(ti, self.build_pod_request_obj, context))
        manifest["metadata"].setdefault("labels", {})[STORE_LABEL] = await ti.host.request("store_id")
        manifest["metadata"].setdefault("annotations", {})[MAIN_ANNOTATION] = manifest["spec"]["containers"][0]["name"]
        try:
            with ti.host.idle(ti) if self.deferrable else nullcontext():
                return await PodRun(self, ti, manifest).run()
        except Exception as error:
            if self.log_pod_spec_on_failure and not isinstance(error, AirflowSkipException):
                self.log.info("The pod was %s", json.dumps(manifest, default=str))
            raise
