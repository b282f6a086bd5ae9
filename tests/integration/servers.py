"""Real servers on loopback. `make tools` fetches their programs."""

import getpass
import os
import socket
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.faults import wait_until

TOOLS = Path(__file__).parents[2] / ".tools"
ACCESS_KEY, SECRET_KEY = "test-access", "test-secret/0123456789"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def serving(command, log, ready, **environment):
    """`ready` is a port, or words that the log must have."""

    def is_ready():
        if isinstance(ready, str):
            return ready in log.read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", ready)) == 0

    options = {"stderr": subprocess.STDOUT, "env": os.environ | environment, "cwd": log.parent}
    with (
        log.open("w") as out,
        subprocess.Popen(list(map(str, command)), stdout=out, **options) as process,
    ):
        try:
            wait_until(lambda: is_ready() or process.poll() is not None, 180)
            assert is_ready(), log.read_text()[-3000:]
            yield process
        finally:
            process.terminate()


@contextmanager
def minio(folder):
    """Yields the options of a `Store`. The bucket "tests" exists."""
    from pyarrow import fs

    port = free_port()
    command = [
        TOOLS / "minio/bin/minio",
        "server",
        folder / "data",
        "--address",
        f"127.0.0.1:{port}",
    ]
    settings = {"MINIO_ROOT_USER": ACCESS_KEY, "MINIO_ROOT_PASSWORD": SECRET_KEY}
    settings |= {"MINIO_BROWSER": "off", "MINIO_UPDATE": "off", "HOME": str(folder)}
    with serving(command, folder / "log", "API:", **settings):
        options = {"endpoint_override": f"http://127.0.0.1:{port}"}
        options |= {"access_key": ACCESS_KEY, "secret_key": SECRET_KEY}
        fs.S3FileSystem(allow_bucket_creation=True, **options).create_dir("tests")
        yield options


@contextmanager
def hdfs(folder):
    """Yields the name node's URI. Its superuser is this process's user."""
    uri = f"hdfs://127.0.0.1:{free_port()}"
    addresses = (
        "namenode.http-address",
        "datanode.address",
        "datanode.http.address",
        "datanode.ipc.address",
    )
    settings = {f"dfs.{name}": "127.0.0.1:0" for name in addresses} | {
        "fs.defaultFS": uri,
        "hadoop.tmp.dir": folder,
        "dfs.replication": 1,
        "dfs.datanode.hostname": "127.0.0.1",
        "dfs.namenode.datanode.registration.ip-hostname-check": "false",
    }
    entries = (
        f"<property><name>{k}</name><value>{v}</value></property>" for k, v in settings.items()
    )
    (folder / "hdfs-site.xml").write_text(f"<configuration>{''.join(entries)}</configuration>")
    (folder / "log4j.properties").write_text(
        "log4j.rootLogger=INFO,out\nlog4j.appender.out=org.apache.log4j.ConsoleAppender\n"
        "log4j.appender.out.layout=org.apache.log4j.SimpleLayout\n"
    )
    for name in ("hdfs", "datanode", "static"):
        (folder / "webapps" / name).mkdir(parents=True)
    java = ["java", "-Xmx512m", "--add-opens=java.base/java.lang=ALL-UNNAMED"]
    java += ["-cp", f"{folder}:{TOOLS}/hadoop/*"]
    name_node, data_node = (
        f"org.apache.hadoop.hdfs.server.{n.lower()}.{n}" for n in ("NameNode", "DataNode")
    )
    user = {"HADOOP_USER_NAME": getpass.getuser()}
    subprocess.run([*java, name_node, "-format", "-force"], check=True, capture_output=True)
    with ExitStack() as stack:
        stack.enter_context(serving([*java, name_node], folder / "name.log", "RPC up at", **user))
        stack.enter_context(
            serving([*java, data_node], folder / "data.log", "sent block report", **user)
        )
        yield uri
