"""Which passwords of connections are masked."""

import pytest

from aioflow.connections import Connection
from aioflow.secrets import masking as secrets


def test_a_password_written_in_a_file_is_masked():
    Connection(conn_type="http", password="literal-pw", extra={"token": "literal-token"})
    assert secrets.mask("literal-pw and literal-token") == "*** and ***"


@pytest.mark.parametrize("password", ["airflow", "x1"])
def test_a_plain_password_is_masked_where_it_is_called_one(password):
    connection = Connection(conn_type="postgres", login="me", password=password)
    for text in (connection.get_uri(), connection.to_json(), str(vars(connection)), f"user=me password={password}"):
        assert password not in secrets.mask(text)
    assert secrets.mask(f"the {password} log") == f"the {password} log"


def test_the_private_key_inside_a_key_file_s_text_is_masked_by_itself():
    key_file = '{"project_id": "project-7731", "private_key": "pem-7731-body"}'
    Connection(conn_type="google_cloud_platform", extra={"keyfile_dict": key_file, "app_key": "app-7731"})
    assert secrets.mask("project-7731 pem-7731-body app-7731") == "project-7731 *** ***"


def test_the_line_break_that_ends_a_secret_stays_in_the_log():
    secrets.register("key-4410-heron\n")
    assert secrets.mask("first: key-4410-heron\nsecond\n") == "first: ***\nsecond\n"
