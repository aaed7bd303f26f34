"""A job of two hosts under the real sagemaker-training toolkit, which reads what SageMaker would mount at /opt/ml."""

import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.processes import ROOT, run
from tests.ray import problem

pytestmark = pytest.mark.ray
HOSTS = ["127.0.0.1", "127.0.0.2"]


def run_host(folder, host):
    base = folder / host
    hyperparameters = {"sagemaker_program": "script.py", "folder": str(folder)}
    configuration = {
        "resourceconfig": {"current_host": host, "hosts": HOSTS, "network_interface_name": "lo"},
        "hyperparameters": {name: json.dumps(value) for name, value in hyperparameters.items()},
        "inputdataconfig": {},
    }
    for name in ("input/config", "code", "model", "output/data"):
        (base / name).mkdir(parents=True)
    for name, content in configuration.items():
        (base / f"input/config/{name}.json").write_text(json.dumps(content))
    shutil.copy(ROOT / "tests/ray/script.py", base / "code")
    run(sys.executable, "-m", "sagemaker_training.cli.train", env={"SAGEMAKER_BASE_DIR": str(base)})
    return (base / "output/success").exists()


def test_an_unchanged_script_spans_the_hosts_and_matches_one_process(tmp_path):
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(run_host, [tmp_path] * 2, HOSTS)) == [True, True]

    cluster, weights = torch.load("result.pt")
    assert cluster == "sagemaker"
    assert problem.noted("steps") == [(step, 2) for step in range(problem.STEPS)]
    assert problem.distance(weights) < 1e-6
