"""Real providers against servers on loopback, in Airflow files and in native DAGs."""

import os

import pytest
from support.providers import HEADS, first_run, logs, states, wait_for, wait_until_deferred

# A new environment compiles each library as it is first imported.
pytestmark = pytest.mark.timeout(600)


@pytest.mark.parametrize("kind", ["airflow2", "native"])
def test_ssh_sftp_and_redis(deployment, sshd, redis, tmp_path, kind):
    source = f"""
        import os
        from base64 import b64decode

        from airflow.providers.redis.hooks.redis import RedisHook
        from airflow.providers.redis.operators.redis_publish import RedisPublishOperator
        from airflow.providers.redis.sensors.redis_key import RedisKeySensor
        from airflow.providers.sftp.operators.sftp import SFTPOperator
        from airflow.providers.sftp.sensors.sftp import SFTPSensor
        from airflow.providers.ssh.operators.ssh import SSHOperator

        HERE, SSH = "{tmp_path}/", dict(ssh_conn_id="ssh_default", cmd_timeout=300)

        with DAG("files", schedule=None):
            arrived = SFTPSensor(task_id="arrived", path=HERE + "in", deferrable=True, poke_interval=0.2)
            get = SFTPOperator(
                task_id="get",
                ssh_conn_id="sftp_default",
                operation="get",
                remote_filepath=HERE + "in",
                local_filepath=HERE + "out",
            )

            @task
            def keep():
                hook = RedisHook()
                print("Logging in with", hook.get_connection("redis_default").password)
                hook.get_conn().set("kept", open(HERE + "out").read())
                return os.getppid()

            kept = RedisKeySensor(task_id="kept", key="kept", redis_conn_id="redis_default")
            arrived >> get >> keep() >> kept >> RedisPublishOperator(task_id="tell", channel="c", message="done")

            # SSHOperator itself does not log output that has come before it first looks.
            SSHOperator(
                task_id="show_key",
                command="cat {sshd.key_file}",
                post_execute=lambda context, result: print(b64decode(result).decode().partition("-----END")[0]),
                **SSH,
            )
    """
    source += """
        with DAG("commands", schedule=None):
            SSHOperator(task_id="bare", command="echo {{ dag_run.conf.text }}", **SSH)
            SSHOperator(task_id="quoted", command="echo {{ dag_run.conf.text | quote }}", **SSH)
            SSHOperator.partial(task_id="mapped", **SSH).expand(command=["echo one", "echo {{ dag_run.conf.text }}"])
    """
    deployment.write(kind, source)
    with deployment.serve() as client:
        files = client.trigger("files")
        wait_until_deferred(files, "arrived")
        (tmp_path / "part").write_text("content")
        (tmp_path / "part").rename(tmp_path / "in")
        assert files.wait() == "success", logs(files)
        assert (files.xcom("keep") == os.getpid()) == (kind == "native")
        assert redis.command("get", "kept") == "content"
        assert "cmdstat_publish:calls=1," in redis.command("info", "commandstats")
        shown = logs(files)
        assert "Logging in with ***" in shown and "BEGIN OPENSSH PRIVATE KEY" in shown
        assert sshd.key.splitlines()[2] not in shown

        commands = client.trigger("commands", conf={"text": f"a; touch {tmp_path}/injected"})
        commands.wait()
        refused = {
            (t.task_id, t.map_index): t.state == "success" or ("UnsafeConf" in t.error and "refused")
            for t in commands.tasks()
        }
        assert refused == {("bare", -1): "refused", ("quoted", -1): True, ("mapped", 0): True, ("mapped", 1): "refused"}
        assert f"a; touch {tmp_path}/injected" in commands.log("quoted")
        assert not (tmp_path / "injected").exists()


@pytest.mark.parametrize("kind", HEADS)
def test_amazon_stays_deferred_across_a_kill(deployment, s3, kind):
    deployment.environment["AIRFLOW_CONN_AWS_DEFAULT"] = s3.connection()
    deployment.environment["BUCKET"] = s3.bucket
    source = """
        import os

        from airflow.providers.amazon.aws.hooks.s3 import S3Hook
        from airflow.providers.amazon.aws.hooks.sqs import SqsHook
        from airflow.providers.amazon.aws.operators.s3 import S3CreateObjectOperator, S3ListOperator
        from airflow.providers.amazon.aws.operators.sqs import SqsPublishOperator
        from airflow.providers.amazon.aws.sensors.s3 import S3KeySensor
        from airflow.providers.amazon.aws.sensors.sqs import SqsSensor
        from airflow.providers.standard.operators.bash import BashOperator

        BUCKET = QUEUE = os.environ["BUCKET"]

        with DAG("receive", schedule=None):

            @task
            def make_queue():
                return SqsHook().create_queue(QUEUE)["QueueUrl"]

            @task
            def read():
                return [S3Hook.__module__, S3Hook().read_key("a; b", BUCKET)]

            message = SqsSensor(
                task_id="message", sqs_queue=make_queue(), deferrable=True, poke_interval=1, wait_time_seconds=0
            )
            body = "{{ ti.xcom_pull('message', key='messages')[0].Body }}"
            put = S3CreateObjectOperator(task_id="put", s3_bucket=BUCKET, s3_key="a; b", data=body)
            there = S3KeySensor(task_id="there", bucket_name=BUCKET, bucket_key="a; b")
            use = BashOperator(task_id="use", bash_command="echo {{ ti.xcom_pull('names')[0] }}")
            message >> put >> there >> read() >> S3ListOperator(task_id="names", bucket=BUCKET) >> use

        with DAG("send", schedule=None):
            SqsPublishOperator(task_id="send", sqs_queue="{{ dag_run.conf.queue }}", message_content="hello")
    """
    deployment.write(kind, source)
    with deployment.serve() as client:
        wait_until_deferred(client.trigger("receive", run_id="r"), "message")
    with deployment.serve() as client:
        run = client.get_run("receive", "r")
        assert states(run)["message"] == "deferred"
        send = client.trigger("send", conf={"queue": run.xcom("make_queue")})
        assert send.wait() == "success", logs(send)
        run.wait()
        assert run.xcom("read") == ["airflow.providers.amazon.aws.hooks.s3", "hello"], logs(run)
        assert {task.try_number for task in run.tasks()} == {1}
        assert [(task.task_id, "UnsafeConf" in task.error) for task in run.tasks() if task.error] == [("use", True)]


@pytest.mark.parametrize("kind", HEADS)
def test_google_cloud_storage(deployment, gcs, tmp_path, kind):
    source = """
        from airflow.providers.google.cloud.hooks.gcs import GCSHook
        from airflow.providers.google.cloud.operators.gcs import GCSCreateBucketOperator, GCSListObjectsOperator
        from airflow.providers.google.cloud.sensors.gcs import GCSObjectExistenceSensor
        from airflow.providers.google.cloud.transfers.local_to_gcs import LocalFilesystemToGCSOperator

        with DAG("receive", schedule=None):

            @task
            def read(names):
                return {name: GCSHook().download("inbox", name).decode() for name in names}

            there = GCSObjectExistenceSensor(
                task_id="there", bucket="inbox", object="today", deferrable=True, poke_interval=0.2
            )
            names = GCSListObjectsOperator(task_id="names", bucket="inbox")
            GCSCreateBucketOperator(task_id="make", bucket_name="inbox") >> there >> names
            read(names.output)

        with DAG("send", schedule=None):
            LocalFilesystemToGCSOperator(task_id="send", src="{{ dag_run.conf.file }}", dst="today", bucket="inbox")
    """
    deployment.write(kind, source)
    (tmp_path / "rows").write_text("1,2")
    with deployment.serve() as client:
        run = client.trigger("receive")
        wait_until_deferred(run, "there")
        send = client.trigger("send", conf={"file": str(tmp_path / "rows")})
        assert send.wait() == "success", logs(send)
        assert run.wait() == "success", logs(run)
        assert run.xcom("read") == {"today": "1,2"}


@pytest.mark.parametrize("kind", HEADS)
def test_a_redis_message_starts_a_run(deployment, redis, kind):
    source = """
        from airflow.providers.common.messaging.triggers.msg_queue import MessageQueueTrigger

        trigger = MessageQueueTrigger(scheme="redis+pubsub", channels=["orders"], poll_interval=0.1)
        with DAG("listen", schedule=[Asset("orders", watchers=[AssetWatcher("orders", trigger)])]):

            @task
            def read(triggering_asset_events):
                return [event.extra["payload"]["data"] for some in triggering_asset_events.values() for event in some]

            read()
    """
    deployment.write(kind, source)
    with deployment.serve() as client:
        wait_for(lambda: redis.command("publish", "orders", "one") == "1")
        run = first_run(client, "listen")
        assert run.wait() == "success", logs(run)
        assert run.xcom("read") == ["one"]
