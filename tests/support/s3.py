"""moto's S3 on loopback, with a record of its requests."""

import json
import threading
from urllib.parse import parse_qsl


class S3Server:
    def __init__(self):
        from moto.server import DomainDispatcherApplication, create_backend_app
        from werkzeug.serving import WSGIRequestHandler, make_server

        class Quiet(WSGIRequestHandler):
            def log(self, *entry):
                pass

        self.requests = []
        self.answer = None
        """A function of the method and query that may give a status and body in moto's place."""
        self._moto = DomainDispatcherApplication(create_backend_app)
        self._server = make_server("127.0.0.1", 0, self._serve, threaded=True, request_handler=Quiet)
        self.address = f"127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self._server.shutdown()
        self._server.server_close()

    def connection(self, **extra):
        extra = {"endpoint_url": f"http://{self.address}", "region_name": "us-east-1", **extra}
        return json.dumps({"conn_type": "aws", "login": "test-key", "password": "s3-Secret-90ab12", "extra": extra})

    @property
    def listings(self):
        return [query for _, query, _ in self.requests if "list-type" in query]

    def fill(self, bucket, keys, content=b"x"):
        """Thousands of objects, without a request for each."""
        from moto.core import DEFAULT_ACCOUNT_ID
        from moto.s3.models import s3_backends

        for key in keys:
            s3_backends[DEFAULT_ACCOUNT_ID]["aws"].put_object(bucket, key, content)

    def _serve(self, environ, start_response):
        method, query = environ["REQUEST_METHOD"], dict(parse_qsl(environ["QUERY_STRING"], keep_blank_values=True))
        self.requests.append((method, query, environ.get("HTTP_AUTHORIZATION", "")))
        if answer := self.answer and self.answer(method, query):
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
            start_response(answer[0], [("Content-Type", "application/xml")])
            return [answer[1].encode()]
        return self._moto(environ, start_response)
