"""The Spark session and the Dask cluster that a job starts for itself are closed to others."""

import json
import subprocess
import sys

import psutil
import pytest
from distributed import Client

from cerebro.backend.dask.backend import dask_client

SESSION = """
import json, psutil
from cerebro.backend.spark.backend import spark_session

settings = {"spark.db.password": "hush", "spark.driver.memory": "600m"}
with spark_session("s", "local[1]", settings) as spark:
    commands = [" ".join(child.cmdline()) for child in psutil.Process().children(True)]
    print(json.dumps([spark.sparkContext.uiWebUrl, spark.conf.get("spark.db.password"), commands]))
with spark_session("s", "local[1]", {"spark.ui.enabled": "true", "spark.ui.port": "0"}) as spark:
    print(json.dumps(spark.sparkContext.uiWebUrl))
"""


def listening_ports():
    return {c.laddr.port for c in psutil.Process().net_connections() if c.status == "LISTEN"}


def test_a_jobs_dask_cluster_serves_no_page_and_no_other_client():
    before = listening_ports()
    with dask_client(None, 2) as client:
        assert client.submit(abs, -1).result() == 1
        nodes = [client.cluster.scheduler, *client.cluster.workers.values()]
        assert listening_ports() - before == {node.port for node in nodes}
        for node in nodes:
            context = node.security.get_listen_args("worker")["ssl_context"]
            assert (node.address[:15], context.verify_mode.name) == (
                "tls://127.0.0.1",
                "CERT_REQUIRED",
            )
        with pytest.raises(OSError, match=r"reset|closed|Timed out"):
            Client(f"tcp://127.0.0.1:{nodes[0].port}", timeout=2, set_as_default=False)


@pytest.mark.slow
def test_a_jobs_spark_session_shows_its_settings_in_no_ui_and_no_command_line():
    printed = subprocess.run(
        [sys.executable, "-c", SESSION], capture_output=True, check=True
    ).stdout
    (ui, password, commands), ui_asked_for = map(json.loads, printed.splitlines()[-2:])
    assert (ui, password) == (None, "hush")
    assert "-Xmx600m" in str(commands)
    assert "hush" not in str(commands)
    assert ui_asked_for.startswith("http://")
