"""Email over SMTP, on aiosmtplib."""

import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field
from email.message import EmailMessage
from typing import Any, Self

from aioflow.connections.services import require
from aioflow.exceptions import AirflowException, AirflowFailException, InvalidRequest
from aioflow.hooks.base import BaseHook
from aioflow.hooks.mail_message import Addresses, Files, build_message
from aioflow.hooks.support import connection_or_default, extras, switch, threaded
from aioflow.model.host import dual
from aioflow.model.settings.configuration import conf
from aioflow.model.settings.connection import fetch_connections
from aioflow.secrets import masking as secrets

_STARTTLS_PORTS = (25, 587)


class SmtpNotConfigured(AirflowException):
    """Neither a connection nor the environment names a mail server."""


@dataclass(frozen=True, slots=True)
class SmtpSettings:
    host: str
    port: int
    login: str | None
    password: str | None = field(repr=False)
    implicit_tls: bool
    starttls: bool
    verify: bool
    ca_file: str | None
    timeout: float
    retry_limit: int
    from_email: str | None
    subject_template: str | None
    html_content_template: str | None


def airflow_option(section: str, name: str) -> str | None:
    """Only one that is set: Airflow's defaults would send mail to this host."""
    stated = conf.stated().get((section, name))
    return None if stated is None else stated.text or None


class SmtpHook(BaseHook):
    """Sends email. It needs the `smtp` extra, and has no OAuth login.

    Each setting comes from the connection `smtp_default`, such as
    `smtp://robot:password@mail.example.com:587?from_email=flows@example.com`, or else from Airflow's `[smtp]` and
    `[email]` options. The connection's extras are:

    - `from_email`: by default the login, if that is an address.
    - `disable_ssl`: TLS is otherwise implicit on any port but 25 and 587.
    - `disable_tls`: STARTTLS is otherwise required, unless TLS is implicit.
    - `ca_file`, `ssl_context`: "none" turns off the check of certificates.
    - `timeout` (30 s), `retry_limit` (5): further tries to connect. A message is never sent twice.
    - `subject_template`, `html_content_template`: files for an operator or a notifier that gives none.

    Tasks' alerts take their templates from `[email]`. With no server set up they are only logged.
    """

    conn_name_attr = "smtp_conn_id"
    default_conn_name = "smtp_default"
    conn_type = "smtp"

    def __init__(self, smtp_conn_id: str | None = None, auth_type: str = "basic") -> None:
        super().__init__()
        self.smtp_conn_id = smtp_conn_id or airflow_option("email", "email_conn_id") or self.default_conn_name
        self.auth_type = auth_type

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        """Each message has a session of its own, so none is open."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        """Each message has a session of its own, so none is open."""

    def get_conn(self) -> Self:
        return self

    @property
    def from_email(self) -> str | None:
        return self.settings().from_email

    def settings(self) -> SmtpSettings:
        """Each setting comes from the connection, else from Airflow's variable for it."""
        connection = connection_or_default(self.smtp_conn_id, self.default_conn_name)
        extra = extras(connection, "smtp")
        if (auth_type := extra.get("auth_type", self.auth_type)) != "basic":
            raise InvalidRequest(f"SMTP auth_type {auth_type!r} is not supported. Log in with a user and password.")
        host = connection.host or airflow_option("smtp", "smtp_host")
        if not host:
            raise SmtpNotConfigured(
                f"No mail server is configured. Add the connection {self.smtp_conn_id!r}, "
                "like smtp://user:password@host:587?from_email=me@example.com, or set AIRFLOW__SMTP__SMTP_HOST."
            )

        def enabled(disabler: str, variable: str, default: bool) -> bool:
            if disabler in extra:
                return not switch(disabler, extra[disabler])
            return switch(f"AIRFLOW__SMTP__{variable}".upper(), airflow_option("smtp", variable) or default)

        port = connection.port or int(airflow_option("smtp", "smtp_port") or 0)
        # Airflow's connections default to TLS from the first byte, and its variables to STARTTLS.
        implicit = port not in _STARTTLS_PORTS if connection.host else port == 465
        implicit = enabled("disable_ssl", "smtp_ssl", implicit)
        password = connection.password or airflow_option("smtp", "smtp_password")
        secrets.register(password)
        context = extra.get("ssl_context") or airflow_option("email", "ssl_context") or "default"
        if context not in ("default", "none"):
            raise InvalidRequest(f"The SMTP setting ssl_context is {context!r}. Use default or none.")
        return SmtpSettings(
            host=host,
            port=port or (465 if implicit else 25),
            login=connection.login or airflow_option("smtp", "smtp_user"),
            password=password,
            implicit_tls=implicit,
            starttls=not implicit and enabled("disable_tls", "smtp_starttls", True),
            verify=context == "default",
            ca_file=extra.get("ca_file"),
            timeout=float(extra.get("timeout") or airflow_option("smtp", "smtp_timeout") or 30),
            retry_limit=int(extra.get("retry_limit", airflow_option("smtp", "smtp_retry_limit") or 5)),
            from_email=extra.get("from_email")
            or airflow_option("email", "from_email")
            or airflow_option("smtp", "smtp_mail_from"),
            subject_template=extra.get("subject_template"),
            html_content_template=extra.get("html_content_template"),
        )

    @dual
    async def send_email_smtp(
        self,
        *,
        to: Addresses,
        subject: str | None = None,
        html_content: str | None = None,
        from_email: str | None = None,
        files: Files = None,
        dryrun: bool = False,
        cc: Addresses = None,
        bcc: Addresses = None,
        mime_subtype: str = "mixed",
        mime_charset: str = "utf-8",
        custom_headers: Mapping[str, Any] | None = None,
    ) -> None:
        await fetch_connections(self)
        settings = self.settings()
        sender = from_email or settings.from_email or ("@" in (settings.login or "") and settings.login)
        if not sender:
            raise InvalidRequest(
                f"The email has no sender. Give from_email, add it to the extra of connection {self.smtp_conn_id!r}, "
                "or set AIRFLOW__SMTP__SMTP_MAIL_FROM."
            )
        if subject is None or html_content is None:
            raise InvalidRequest("An email needs a subject and html_content.")
        message, envelope_sender, recipients = await threaded(build_message)(
            sender=sender,
            to=to,
            subject=subject,
            html=html_content,
            files=files,
            cc=cc,
            bcc=bcc,
            mime_subtype=mime_subtype,
            mime_charset=mime_charset,
            custom_headers=custom_headers,
        )
        if not dryrun:
            await self._deliver(settings, message, envelope_sender, recipients)

    @dual
    async def test_connection(self) -> tuple[bool, str]:
        try:
            async with await self._connect(self.settings()) as client:
                await client.noop()
        except Exception as error:
            return False, secrets.mask(str(error))
        return True, "Connection successfully tested"

    async def _deliver(self, settings: SmtpSettings, message: EmailMessage, sender: str, to: list[str]) -> None:
        async with await self._connect(settings) as client:
            try:
                refused, _ = await client.send_message(message, sender=sender, recipients=to)
            except Exception as error:
                raise _as_smtplib(error) or error from None
        self.log.info("Sent an email to %s", ", ".join(address for address in to if address not in refused))
        if refused:
            replies = ", ".join(f"{address}: {reply.code} {reply.message}" for address, reply in refused.items())
            raise AirflowFailException(
                f"The mail server refused {replies}. The other recipients have their copy, so this is not retried."
            )

    async def _connect(self, settings: SmtpSettings) -> Any:
        aiosmtplib = require("aiosmtplib", "Sending email", "smtp")
        context = await _tls_context(settings) if settings.implicit_tls or settings.starttls else None
        failures = 0
        while True:
            client = aiosmtplib.SMTP(
                hostname=settings.host,
                port=settings.port,
                username=settings.login if settings.password else None,
                password=settings.password,
                use_tls=settings.implicit_tls,
                start_tls=settings.starttls,
                tls_context=context,
                timeout=settings.timeout,
            )
            try:
                await client.connect()
            except (aiosmtplib.SMTPException, OSError) as error:
                client.close()
                failures += 1
                passing = isinstance(error, ConnectionError) and not isinstance(error.__cause__, ssl.SSLError)
                if not passing or failures > settings.retry_limit:
                    raise _as_smtplib(error) or AirflowException(_explain(settings, error)) from None
            else:
                return client


@threaded
def _tls_context(settings: SmtpSettings) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=settings.ca_file)
    if not settings.verify:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    return context


def _as_smtplib(error: Any) -> Exception | None:
    """A server's refusal as the standard library raises it, since that is what code written for Airflow catches."""
    import smtplib

    match type(error).__name__:
        case "SMTPRecipientsRefused":
            replies = {each.recipient: (each.code, each.message.encode()) for each in error.recipients}
            return smtplib.SMTPRecipientsRefused(replies)
        case "SMTPSenderRefused":
            return smtplib.SMTPSenderRefused(error.code, error.message.encode(), error.sender)
        case "SMTPDataError":
            return smtplib.SMTPDataError(error.code, error.message.encode())
        case "SMTPAuthenticationError":
            return smtplib.SMTPAuthenticationError(error.code, error.message.encode())
    return None


def _explain(settings: SmtpSettings, error: Exception) -> str:
    problem = f"No session with the mail server {settings.host}:{settings.port}: {error}"
    if "CERTIFICATE_VERIFY_FAILED" in problem:
        return f"{problem} To trust a private authority, name its certificate in the connection's extra ca_file."
    if "WRONG_VERSION_NUMBER" in problem:
        return f"{problem} The server does not begin with TLS. For STARTTLS, set the extra disable_ssl=true."
    if "STARTTLS" in problem:
        return f"{problem} To send unencrypted, set the extra disable_tls=true or AIRFLOW__SMTP__SMTP_STARTTLS=false."
    return problem


@dual
async def send_email(
    to: Addresses,
    subject: str,
    html_content: str,
    files: Files = None,
    dryrun: bool = False,
    cc: Addresses = None,
    bcc: Addresses = None,
    mime_subtype: str = "mixed",
    mime_charset: str = "utf-8",
    conn_id: str | None = None,
    custom_headers: Mapping[str, Any] | None = None,
    from_email: str | None = None,
) -> None:
    """Send one email through `SmtpHook`."""
    await SmtpHook(conn_id).send_email_smtp(
        to=to,
        subject=subject,
        html_content=html_content,
        from_email=from_email,
        files=files,
        dryrun=dryrun,
        cc=cc,
        bcc=bcc,
        mime_subtype=mime_subtype,
        mime_charset=mime_charset,
        custom_headers=custom_headers,
    )
