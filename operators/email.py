"""Sends email from a task or from a callback."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, Unpack, cast

from aioflow.hooks.mail_alerts import render_alert
from aioflow.hooks.mail_message import Addresses, Files
from aioflow.hooks.smtp import SmtpHook
from aioflow.hooks.support import threaded
from aioflow.model.host import overridable
from aioflow.model.notifier import BaseNotifier
from aioflow.model.operator import BaseOperator
from aioflow.model.options import OperatorOptions
from aioflow.model.runtime.context import Context, instance_of
from aioflow.model.templates.rendering import render_value
from aioflow.secrets import masking as secrets

_MESSAGE_FIELDS = (
    *("to", "subject", "html_content", "from_email", "files"),
    *("cc", "bcc", "mime_subtype", "mime_charset", "custom_headers"),
)


async def _message(
    owner: object, hook: SmtpHook, render: Callable[..., Any], body_file: str | None = None
) -> dict[str, Any]:
    """A missing subject or body comes from the template file that the connection names."""
    message = {name: getattr(owner, name) for name in _MESSAGE_FIELDS}
    settings = hook.settings()
    files = {"subject": settings.subject_template, "html_content": body_file or settings.html_content_template}
    for name, path in files.items():
        if message[name] is None and path:
            source = await threaded(Path(path).read_text)("utf-8-sig")
            message[name] = await threaded(render)(source, field=name)
    return message


class EmailOperator(BaseOperator):
    """Sends an email through `SmtpHook`. `html_content` may name an `.html` template.

    A line break in an address, the subject or a header fails the task. If the server refuses only some recipients, it
    fails with no retry, since the others have their copy.
    """

    template_fields: Sequence[str] = (*_MESSAGE_FIELDS, "conn_id")
    template_ext: Sequence[str] = (".html",)
    template_guards = {"html_content": "html"}
    ui_color = "#e6faf9"

    def __init__(
        self,
        *,
        to: Addresses,
        subject: str | None = None,
        html_content: str | None = None,
        from_email: str | None = None,
        files: Files = None,
        cc: Addresses = None,
        bcc: Addresses = None,
        mime_subtype: str = "mixed",
        mime_charset: str = "utf-8",
        conn_id: str | None = None,
        custom_headers: Mapping[str, Any] | None = None,
        **kwargs: Unpack[OperatorOptions],
    ) -> None:
        super().__init__(**kwargs)
        self.to = to
        self.subject = subject
        self.html_content = html_content
        self.from_email = from_email
        self.files = _attachments(files)
        self.cc = cc
        self.bcc = bcc
        self.mime_subtype = mime_subtype
        self.mime_charset = mime_charset
        self.conn_id = conn_id
        self.custom_headers = custom_headers

    @overridable
    async def execute(self, context: Context) -> None:
        hook = SmtpHook(self.conn_id)
        message = await _message(self, hook, functools.partial(render_value, ti=instance_of(context, self), task=self))
        await hook.send_email_smtp(**message)


def _attachments(files: Any) -> Any:
    """An attachment named report.html is a file to send, and must not be loaded as a template."""
    if isinstance(files, list | tuple):
        return [_attachments(file) for file in files]
    return files + '{{ "" }}' if isinstance(files, str) and files.lower().endswith(".html") else files


@dataclass(eq=False, repr=False)
class SmtpNotifier(BaseNotifier):
    """A callback that sends an email. With no subject or body, it describes the task."""

    # An annotation would make this an argument.
    template_fields = cast("Sequence[str]", (*_MESSAGE_FIELDS, "smtp_conn_id"))
    template_guards = {"html_content": "html"}

    to: Addresses
    from_email: str | None = None
    subject: str | None = None
    html_content: str | None = None
    files: Files = None
    cc: Addresses = None
    bcc: Addresses = None
    mime_subtype: str = "mixed"
    mime_charset: str = "utf-8"
    custom_headers: Mapping[str, Any] | None = None
    smtp_conn_id: str | None = None
    auth_type: str = "basic"
    _: KW_ONLY
    template: str | None = None

    @overridable
    async def notify(self, context: Context) -> None:
        hook = SmtpHook(self.smtp_conn_id, self.auth_type)
        settings = hook.settings()
        subject, body = await render_alert(context)
        if self.subject is None and not settings.subject_template:
            self.subject = subject
        if self.html_content is None and not (self.template or settings.html_content_template):
            self.html_content = body
        message = await _message(self, hook, functools.partial(self.render, context=context), self.template)
        # An exception's text can hold a password, and mail is read by more people than a log.
        message |= {name: secrets.mask(str(message[name])) for name in ("subject", "html_content")}
        await hook.send_email_smtp(**message)


send_smtp_notification = SmtpNotifier
