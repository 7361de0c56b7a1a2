"""Code that catches an error of a provider's hook also catches that of aioflow's own."""

import json

import pytest
from support.dag_files import write

CALLS = """
    import json, sys, tempfile

    from airflow.providers.amazon.aws.hooks.s3 import S3Hook as Provided
    from aioflow.hooks.s3 import S3Hook as Own

    B, NONE = sys.argv[1], "no-such-bucket"
    calls = {
        "read a missing key": lambda hook: hook.read_key("absent", B),
        "get a missing key": lambda hook: hook.get_key("absent", B),
        "download a missing key": lambda hook: hook.download_file("absent", B, tempfile.gettempdir()),
        "copy a missing key": lambda hook: hook.copy_object("absent", "copy", B, B),
        "look for a missing key": lambda hook: hook.check_for_key("absent", B),
        "look for a missing bucket": lambda hook: hook.check_for_bucket(NONE),
        "read from a missing bucket": lambda hook: hook.read_key("there", NONE),
        "list a missing bucket": lambda hook: hook.list_keys(NONE),
        "write to a missing bucket": lambda hook: hook.load_string("x", "new", NONE),
        "upload to a missing bucket": lambda hook: hook.load_file(__file__, "new", NONE),
        "upload a missing file": lambda hook: hook.load_file("absent", "new", B),
        "delete a missing bucket": lambda hook: hook.delete_bucket(NONE),
        "delete a full bucket": lambda hook: hook.delete_bucket(B),
        "delete from a missing bucket": lambda hook: hook.delete_objects(NONE, ["there"]),
        "tags of a missing bucket": lambda hook: hook.get_bucket_tagging(NONE),
        "tags of a bucket with none": lambda hook: hook.get_bucket_tagging(B),
        "half a tag": lambda hook: hook.put_bucket_tagging(key="k", bucket_name=B),
        "overwrite": lambda hook: hook.load_string("x", "there", B),
        "unknown compression": lambda hook: hook.load_string("x", "new", B, compression="zip"),
        "download over a file": lambda hook: [hook.download_file("there", B, ".", True, False) for _ in "12"],
        "no bucket in a URL": lambda hook: hook.parse_s3_url("there"),
        "no bucket at all": lambda hook: hook.read_key("there"),
        "two buckets": lambda hook: hook.copy_object(f"s3://{B}/there", "copy", B, B),
    }

    def raised(call, hook):
        try:
            call(hook)
        except Exception as error:
            return [kind.__name__ for kind in type(error).__mro__]
        return [None]

    provided, own = Provided(), Own()
    print(json.dumps({name: [raised(call, provided)[0], raised(call, own)] for name, call in calls.items()}))
"""


@pytest.mark.timeout(600)
def test_s3(deployment, s3, tmp_path):
    deployment.environment["AIRFLOW_CONN_AWS_DEFAULT"] = s3.connection()
    s3.fill(s3.bucket, ["there"])
    output = deployment.run_python(write(tmp_path / "calls.py", CALLS), s3.bucket)
    errors = json.loads(output.splitlines()[-1])
    assert errors["read a missing key"][0] == "ClientError"
    assert {name: (theirs, ours[0]) for name, (theirs, ours) in errors.items() if theirs not in ours} == {}
