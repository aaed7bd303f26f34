"""Spark sessions on this machine. A process can have only one at a time."""

import os
import sys

_QUICK_JAVA = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -Xshare:auto"  # these runs are too short to repay more


def start(master, settings=None):
    """The running session if it has these settings, or else a new one."""
    from pyspark.sql import SparkSession

    name = f"{master} {settings}"
    if (running := SparkSession.getActiveSession()) is not None and running.sparkContext.appName == name:
        return running
    stop()
    os.environ["PYSPARK_PYTHON"] = sys.executable
    common = {
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.driver.host": "127.0.0.1",
        "spark.driver.extraJavaOptions": _QUICK_JAVA,
        "spark.executor.extraJavaOptions": _QUICK_JAVA,
        "spark.sql.shuffle.partitions": "2",
        "spark.locality.wait": "0",
    }
    session = SparkSession.builder.master(master).appName(name).config(map=common | (settings or {})).getOrCreate()
    session.sparkContext.setLogLevel("OFF")
    return session


def stop():
    from pyspark.sql import SparkSession

    if (running := SparkSession.getActiveSession()) is not None:
        running.stop()
