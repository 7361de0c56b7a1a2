"""Slack's incoming webhooks and Web API, on slack_sdk."""

import json
from typing import Any

from aioflow.connections.services import require
from aioflow.exceptions import AirflowException, AirflowNotFoundException
from aioflow.hooks.base import BaseHook
from aioflow.hooks.support import extras, threaded
from aioflow.model.settings.connection import Connection
from aioflow.secrets import masking as secrets

_MESSAGE_ARGUMENTS = ("message", "attachments", "blocks", "channel", "username", "icon_emoji", "icon_url", "link_names")


class _SlackBase(BaseHook):
    conn_type: str

    def __init__(self, timeout: int | None, proxy: str | None, retry_handlers: list[Any] | None, more: Any) -> None:
        super().__init__()
        self.timeout = timeout
        self.proxy = proxy
        self.retry_handlers = retry_handlers
        self.extra_client_args = more

    @property
    def client(self) -> Any:
        return self.get_conn()

    def _client_options(self, connection: Connection) -> dict[str, Any]:
        extra = extras(connection, self.conn_type)
        handlers = self.retry_handlers
        if handlers is None:
            retry = require("slack_sdk.http_retry", "Slack", "slack")
            # Slack takes about one message a second, which a burst of failure alerts exceeds.
            handlers = [retry.ConnectionErrorRetryHandler(), retry.RateLimitErrorRetryHandler(max_retry_count=3)]
        return {
            "timeout": int(self.timeout or extra.get("timeout", 30)),
            "proxy": self.proxy or extra.get("proxy"),
            "retry_handlers": handlers,
            **self.extra_client_args,
        }


class SlackWebhookHook(_SlackBase):
    """Posts to an incoming webhook. The password of `slack_default` is its URL, or the part after `/services/`.

    Both Slack hooks need the `slack` extra, and take the extras `timeout` and `proxy`. Without `retry_handlers`, a 429
    is retried three times and a broken connection once. They are tested only against a stand-in.
    """

    conn_name_attr = "slack_webhook_conn_id"
    default_conn_name = "slack_default"
    conn_type = "slackwebhook"

    def __init__(
        self,
        *,
        slack_webhook_conn_id: str | None = None,
        http_conn_id: str | None = None,
        webhook_token: str | None = None,
        timeout: int | None = None,
        proxy: str | None = None,
        retry_handlers: list[Any] | None = None,
        **extra_client_args: Any,
    ) -> None:
        """The older hook named its webhook by `http_conn_id` or `webhook_token`, and took the message too."""
        given = {name: extra_client_args.pop(name, None) for name in _MESSAGE_ARGUMENTS}
        self._message = {"text" if name == "message" else name: value for name, value in given.items() if value}
        super().__init__(timeout, proxy, retry_handlers, extra_client_args)
        self.slack_webhook_conn_id = slack_webhook_conn_id or http_conn_id
        self.webhook_token = webhook_token

    def get_conn(self) -> Any:
        """slack_sdk's blocking `WebhookClient`."""
        if self.webhook_token and not self.slack_webhook_conn_id:
            connection = Connection()
        else:
            connection = self.get_connection(self.slack_webhook_conn_id or self.default_conn_name)
        webhook = require("slack_sdk.webhook", "Slack", "slack")
        return webhook.WebhookClient(self._url(connection), **self._client_options(connection))

    def _url(self, connection: Connection) -> str:
        token = self.webhook_token or connection.password or extras(connection, self.conn_type).get("webhook_token")
        token = (token or "").strip()
        if not token:
            raise AirflowNotFoundException(
                f"The connection {connection.conn_id!r} has no password. "
                "Put the webhook's URL there, or the part of it after /services/."
            )
        secrets.register(token)
        if "://" in token:
            return token
        base = connection.host or "hooks.slack.com/services"
        if "://" not in base:
            base = f"{connection.schema or 'https'}://{base}"
        if connection.port:
            scheme, _, host, *path = base.split("/")
            base = "/".join([scheme, "", f"{host}:{connection.port}", *path])
        return f"{base.rstrip('/')}/{token.lstrip('/')}"

    @threaded
    def send_dict(self, body: dict[str, Any] | str, *, headers: dict[str, str] | None = None) -> Any:
        message = json.loads(body) if isinstance(body, str) else body
        if not isinstance(message, dict):
            raise TypeError(f"A Slack message is a dict, but this is {type(message).__name__}.")
        response = self.get_conn().send_dict(message, headers=headers)
        # The client returns refusals like any other reply.
        if response.status_code >= 300:
            raise AirflowException(f"Slack refused the message: {response.status_code} {response.body[:500]}")
        return response

    def send(self, *, headers: dict[str, str] | None = None, **message: Any) -> Any:
        """The keywords are Slack's fields: `text`, `blocks`, `attachments`, `unfurl_links` and so on."""
        message = self._message | message
        for name in ("blocks", "attachments"):
            if isinstance(parts := message.get(name), list | tuple):
                message[name] = [part.to_dict() if hasattr(part, "to_dict") else part for part in parts] or None
        return self.send_dict(message, headers=headers)

    def execute(self) -> Any:
        return self.send()

    def send_text(self, text: str, **options: Any) -> Any:
        return self.send(text=text, **options)


class SlackHook(_SlackBase):
    """Calls the Web API. The password of `slack_api_default` is the token. `client` has slack_sdk's other methods."""

    conn_name_attr = "slack_conn_id"
    default_conn_name = "slack_api_default"
    conn_type = "slack"

    def __init__(
        self,
        *,
        slack_conn_id: str | None = None,
        token: str | None = None,
        base_url: str | None = None,
        timeout: int | None = None,
        proxy: str | None = None,
        retry_handlers: list[Any] | None = None,
        **extra_client_args: Any,
    ) -> None:
        super().__init__(timeout, proxy, retry_handlers, extra_client_args)
        self.slack_conn_id = slack_conn_id or self.default_conn_name
        self.token = token
        self.base_url = base_url

    def get_conn(self) -> Any:
        """slack_sdk's blocking `WebClient`."""
        connection = Connection(password=self.token) if self.token else self.get_connection(self.slack_conn_id)
        if not connection.password:
            raise AirflowNotFoundException(
                f"The connection {self.slack_conn_id!r} has no password. Put the API token there."
            )
        secrets.register(connection.password)
        options = self._client_options(connection)
        if base_url := self.base_url or extras(connection, self.conn_type).get("base_url"):
            options["base_url"] = base_url.rstrip("/") + "/"
        return require("slack_sdk", "Slack", "slack").WebClient(connection.password, **options)

    @threaded
    def call(self, api_method: str, **kwargs: Any) -> Any:
        """Call a Web API method. A reply that is not `ok` raises slack_sdk's `SlackApiError`."""
        return self.get_conn().api_call(api_method, **kwargs)

    @threaded
    def test_connection(self) -> tuple[bool, str]:
        try:
            self.call("auth.test")
        except Exception as error:
            return False, secrets.mask(str(error))
        return True, "Connection successfully tested"
