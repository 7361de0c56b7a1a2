"""A mail server on loopback."""

import email
import email.policy
import ssl

import trustme
from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult
from support.servers import free_port

LOGIN, PASSWORD = "robot", "mail-Pw-51c0de"


class MailServer:
    """`security` is none, starttls or tls. With either kind of TLS it also demands a login."""

    def __init__(self, folder, security="none"):
        self.port = free_port()
        self.envelopes = []
        self.ca_file = folder / "mail-ca.pem"
        options = {}
        if security != "none":
            authority = trustme.CA()
            authority.cert_pem.write_to_path(self.ca_file)
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            authority.issue_cert("127.0.0.1").configure_cert(context)
            options = {"authenticator": self._check_login, "auth_require_tls": security == "starttls"}
            options |= {"ssl_context" if security == "tls" else "tls_context": context}
        self.demands_login = bool(options)
        self._controller = Controller(self, hostname="127.0.0.1", port=self.port, server_hostname="test", **options)

    def __enter__(self):
        self._controller.start()
        return self

    def __exit__(self, *error):
        self._controller.stop()

    @property
    def uri(self):
        return f"smtp://127.0.0.1:{self.port}?disable_ssl=true&disable_tls=true&from_email=flows@example.com"

    @property
    def messages(self):
        return [email.message_from_bytes(each.content, policy=email.policy.default) for each in self.envelopes]

    @property
    def bodies(self):
        return [message.get_body().get_content().strip() for message in self.messages]

    def _check_login(self, server, session, envelope, mechanism, given):
        return AuthResult(success=(given.login, given.password) == (LOGIN.encode(), PASSWORD.encode()), handled=False)

    async def handle_RCPT(self, server, session, envelope, address, options):
        if self.demands_login and not session.authenticated:
            return "530 Log in first"
        if address.startswith("nobody@"):
            return "550 No such user"
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, server, session, envelope):
        self.envelopes.append(envelope)
        return "250 OK"
