"""The driver and the executors on two hosts, which are network namespaces made here."""

import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pyspark
import pytest

from cerebro.tune import load_result
from tests.linear import assert_sequential, linear

DRIVER, EXECUTOR = "10.77.0.1", "10.77.0.2"
SCRIPT = f"""
import shutil, sys
from pyspark.sql import SparkSession
from cerebro.backend import SparkBackend
from cerebro.tune import GridSearch, hp_choice

sys.path.insert(0, "private")
import only_on_the_driver as own
shutil.rmtree("private")

settings = {{"spark.executor.cores": "1", "spark.ui.enabled": "false", "spark.log.level": "ERROR"}}
spark = SparkSession.builder.master("spark://{DRIVER}:7077").config(map=settings).getOrCreate()
space = {{"lr": hp_choice([0.1, 0.01])}}
backend = SparkBackend(spark, 2)
search = GridSearch(backend, sys.argv[1], own.build, space, 2, shuffle=False, name="s")
search.fit_on_prepared_data()
"""
BUILD = """
from cerebro_numpy import Estimator, Linear


def build(params):
    import psutil
    for connection in psutil.Process().net_connections("tcp"):
        print("connection", connection.laddr.ip, connection.raddr.ip)
    return Estimator(Linear(seed=1), params["lr"], dropout=0.2)
"""


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


@pytest.fixture
def hosts():
    """Two namespaces, joined to each other and to nothing else."""
    names = {DRIVER: f"cerebro-{os.getpid()}-a", EXECUTOR: f"cerebro-{os.getpid()}-b"}
    with ExitStack() as stack:
        try:
            for name in names.values():
                ip("netns", "add", name)
                stack.callback(ip, "netns", "delete", name)
            peer = ("peer", "name", "eth0", "netns", names[EXECUTOR])
            ip("-n", names[DRIVER], "link", "add", "eth0", "type", "veth", *peer)
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"this machine does not let the tests make network namespaces: {error}")
        for address, name in names.items():
            ip("-n", name, "address", "add", f"{address}/24", "dev", "eth0")
            for link in ("lo", "eth0"):
                ip("-n", name, "link", "set", link, "up")
        yield names


def test_a_search_crosses_hosts_with_a_builder_that_executors_lack(hosts, prepared, tmp_path):
    home = Path(pyspark.__file__).parent
    (tmp_path / "private").mkdir()
    (tmp_path / "private" / "only_on_the_driver.py").write_text(BUILD)

    def on(address, *command):
        settings = [f"SPARK_LOCAL_IP={address}", f"SPARK_LOCAL_HOSTNAME={address}"]
        settings += [f"SPARK_HOME={home}", f"PYSPARK_PYTHON={sys.executable}"]
        return ["ip", "netns", "exec", hosts[address], "env", *settings, *map(str, command)]

    start, deploy = home / "bin" / "spark-class", "org.apache.spark.deploy"
    worker = ["-c", 2, "-m", "2g", "-d", tmp_path / "work", f"spark://{DRIVER}:7077"]
    daemons = [
        on(DRIVER, start, f"{deploy}.master.Master", "--host", DRIVER),
        on(EXECUTOR, start, f"{deploy}.worker.Worker", *worker),
    ]
    with ExitStack() as stack:
        for command in daemons:
            daemon = stack.enter_context(subprocess.Popen(command))
            stack.callback(daemon.terminate)
        driver = on(DRIVER, sys.executable, "-c", SCRIPT, prepared.prefix_path)
        output = subprocess.check_output(driver, cwd=tmp_path, text=True, timeout=500)

    connections = {line for line in output.splitlines() if line.startswith("connection")}
    assert connections == {f"connection {EXECUTOR} {DRIVER}"}
    assert_sequential(load_result(prepared, "s"), linear, prepared)
