"""SLURM's variables and a recording scontrol, for tests that need no daemons."""

import os
from pathlib import Path


class Scheduler:
    def __init__(self, folder, monkeypatch):
        self._monkeypatch = monkeypatch
        self.scontrol = Path(folder, "bin", "scontrol")
        self._calls = Path(folder, "scontrol.calls")
        self.scontrol.parent.mkdir()
        self.answer("exit 0")
        monkeypatch.setenv("PATH", str(self.scontrol.parent))  # so that a real one can never be reached

    def answer(self, script):
        self.scontrol.write_text(f'#!/bin/sh\necho "$@" >>"{self._calls}"\n{script}\n')
        self.scontrol.chmod(0o755)

    def start(self, job, requeues=0, **more):
        for name in [name for name in os.environ if name.startswith("SLURM_")]:
            self._monkeypatch.delenv(name)
        for name, value in {"SLURM_JOB_ID": job, "SLURM_RESTART_COUNT": requeues, **more}.items():
            self._monkeypatch.setenv(name, str(value))

    @property
    def calls(self):
        return self._calls.read_text().splitlines() if self._calls.exists() else []
