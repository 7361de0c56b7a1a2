"""Posts to Slack from a task or from a callback."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Unpack, cast

from aioflow.exceptions import DagDefinitionError
from aioflow.hooks.slack import SlackHook, SlackWebhookHook
from aioflow.model.host import overridable
from aioflow.model.notifier import BaseNotifier
from aioflow.model.operator import BaseOperator
from aioflow.model.options import OperatorOptions
from aioflow.model.runtime.context import Context
from aioflow.secrets import masking as secrets


def _given(owner: object, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(owner, name)) not in (None, "", [], ())}


class SlackWebhookOperator(BaseOperator):
    """Posts a message through `SlackWebhookHook`."""

    template_fields: Sequence[str] = (
        *("message", "attachments", "blocks", "channel", "username", "proxy"),
        *("slack_webhook_conn_id", "webhook_token"),
    )

    def __init__(
        self,
        *,
        slack_webhook_conn_id: str | None = None,
        message: str = "",
        attachments: list[Any] | None = None,
        blocks: list[Any] | None = None,
        channel: str | None = None,
        username: str | None = None,
        icon_emoji: str | None = None,
        icon_url: str | None = None,
        link_names: bool | None = None,
        proxy: str | None = None,
        timeout: int | None = None,
        retry_handlers: list[Any] | None = None,
        http_conn_id: str | None = None,
        webhook_token: str | None = None,
        **kwargs: Unpack[OperatorOptions],
    ) -> None:
        super().__init__(**kwargs)
        if isinstance(webhook_token, str) and "{{" not in webhook_token:
            secrets.register(webhook_token)
        self.slack_webhook_conn_id = slack_webhook_conn_id or http_conn_id
        self.webhook_token = webhook_token
        self.message = message
        self.attachments = attachments
        self.blocks = blocks
        self.channel = channel
        self.username = username
        self.icon_emoji = icon_emoji
        self.icon_url = icon_url
        self.link_names = link_names
        self.proxy = proxy
        self.timeout = timeout
        self.retry_handlers = retry_handlers

    @cached_property
    def hook(self) -> SlackWebhookHook:
        options = _given(self, "slack_webhook_conn_id", "webhook_token", "proxy", "timeout")
        return SlackWebhookHook(retry_handlers=self.retry_handlers, **options)

    @overridable
    async def execute(self, context: Context | None = None) -> None:
        fields = _given(self, "attachments", "blocks", "channel", "username", "icon_emoji", "icon_url", "link_names")
        await self.hook.send(text=self.message, **fields)


class SlackAPIOperator(BaseOperator):
    """Calls one method of the Web API."""

    template_fields: Sequence[str] = ("slack_conn_id",)

    def __init__(
        self,
        *,
        slack_conn_id: str = SlackHook.default_conn_name,
        token: str | None = None,
        method: str | None = None,
        api_params: dict[str, Any] | None = None,
        base_url: str | None = None,
        proxy: str | None = None,
        timeout: int | None = None,
        retry_handlers: list[Any] | None = None,
        **kwargs: Unpack[OperatorOptions],
    ) -> None:
        super().__init__(**kwargs)
        self.slack_conn_id = slack_conn_id
        self.token = token
        self.method = method
        self.api_params = api_params
        self.base_url = base_url
        self.proxy = proxy
        self.timeout = timeout
        self.retry_handlers = retry_handlers

    @cached_property
    def hook(self) -> SlackHook:
        options = _given(self, "slack_conn_id", "token", "base_url", "proxy", "timeout")
        return SlackHook(retry_handlers=self.retry_handlers, **options)

    def construct_api_call_params(self) -> None:
        """A subclass sets `api_params` here, from its rendered fields."""

    @overridable
    async def execute(self, context: Context | None = None) -> None:
        if not self.method:
            raise DagDefinitionError(f"Task {self.task_id!r} names no method of Slack's API. Give it a method.")
        if not self.api_params:
            self.construct_api_call_params()
        await self.hook.call(self.method, json=self.api_params or {})


class SlackAPIPostOperator(SlackAPIOperator):
    """Posts a message through `SlackHook`."""

    template_fields: Sequence[str] = (
        *("username", "text", "attachments", "blocks", "channel", "thread_ts", "slack_conn_id"),
    )

    def __init__(
        self,
        *,
        channel: str = "#general",
        username: str | None = None,
        text: str = "",
        icon_url: str | None = None,
        blocks: list[Any] | None = None,
        attachments: list[Any] | None = None,
        thread_ts: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(method="chat.postMessage", **kwargs)
        self.channel = channel
        self.username = username
        self.text = text
        self.icon_url = icon_url
        self.blocks = blocks
        self.attachments = attachments
        self.thread_ts = thread_ts

    def construct_api_call_params(self) -> None:
        self.api_params = _given(self, "channel", "username", "text", "icon_url", "blocks", "attachments", "thread_ts")


@dataclass(eq=False, repr=False, kw_only=True)
class SlackWebhookNotifier(BaseNotifier):
    """A callback that posts through `SlackWebhookHook`, with known secrets masked."""

    # An annotation would make this an argument.
    template_fields = cast(
        "Sequence[str]", ("slack_webhook_conn_id", "text", "attachments", "blocks", "proxy", "timeout")
    )

    slack_webhook_conn_id: str = SlackWebhookHook.default_conn_name
    text: str
    blocks: list[Any] | None = None
    unfurl_links: bool | None = None
    unfurl_media: bool | None = None
    proxy: str | None = None
    timeout: int | None = None
    attachments: list[Any] | None = None
    retry_handlers: list[Any] | None = None

    @overridable
    async def notify(self, context: Context) -> None:
        options = _given(self, "slack_webhook_conn_id", "proxy", "timeout")
        message = _given(self, "text", "blocks", "attachments", "unfurl_links", "unfurl_media")
        await SlackWebhookHook(retry_handlers=self.retry_handlers, **options).send(**secrets.mask_value(message))


@dataclass(eq=False, repr=False, kw_only=True)
class SlackNotifier(BaseNotifier):
    """A callback that posts through `SlackHook`, with known secrets masked."""

    template_fields = cast("Sequence[str]", ("text", "channel", "username", "attachments", "blocks", "slack_conn_id"))

    slack_conn_id: str = SlackHook.default_conn_name
    text: str = ""
    channel: str = "#general"
    username: str | None = None
    icon_url: str | None = None
    attachments: Sequence[Any] = ()
    blocks: Sequence[Any] = ()
    base_url: str | None = None
    proxy: str | None = None
    timeout: int | None = None
    retry_handlers: list[Any] | None = None
    unfurl_links: bool = True
    unfurl_media: bool = True

    @overridable
    async def notify(self, context: Context) -> None:
        options = _given(self, "slack_conn_id", "base_url", "proxy", "timeout")
        fields = ("channel", "username", "text", "icon_url", "attachments", "blocks", "unfurl_links", "unfurl_media")
        hook = SlackHook(retry_handlers=self.retry_handlers, **options)
        await hook.call("chat.postMessage", json=secrets.mask_value(_given(self, *fields)))


send_slack_webhook_notification = SlackWebhookNotifier
send_slack_notification = SlackNotifier
