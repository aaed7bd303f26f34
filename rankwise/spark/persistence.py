"""Saving and loading the Estimator and its model, wherever Spark saves a pipeline's other stages."""

from __future__ import annotations

import os
import tempfile
from typing import Any

import torch
from pyspark import cloudpickle
from pyspark.ml.param import Params
from pyspark.ml.util import DefaultParamsReader, DefaultParamsWriter, MLReadable, MLReader, MLWritable, MLWriter
from pyspark.sql import SparkSession

from rankwise.errors import CheckpointError

_FILE = "state.pt"
_VERSION = 1


class Stage(Params, MLReadable, MLWritable):  # type: ignore[misc]
    """A pipeline stage whose params hold modules and callbacks, which Spark's own JSON cannot."""

    saved_attributes: tuple[str, ...] = ()

    def write(self) -> MLWriter:
        return _Writer(self)

    @classmethod
    def read(cls) -> MLReader:
        return _Reader(cls)


class _Writer(MLWriter):  # type: ignore[misc]
    def __init__(self, stage: Stage) -> None:
        super().__init__()
        self._stage = stage

    def save(self, path: str | os.PathLike[str]) -> None:
        stage = self._stage
        state = {
            "params": {param.name: stage.getOrDefault(param) for param in stage.params if stage.isSet(param)},
            "attributes": {name: getattr(stage, name) for name in stage.saved_attributes},
        }
        with tempfile.TemporaryDirectory() as scratch:
            self._file = os.path.join(scratch, _FILE)
            torch.save(state, self._file, pickle_module=cloudpickle, pickle_protocol=4)
            super().save(os.fspath(path))  # only now, since overwrite() deletes what the path holds

    def saveImpl(self, path: str) -> None:
        session = self.sparkSession
        DefaultParamsWriter.saveMetadata(self._stage, path, session.sparkContext, {"rankwise": _VERSION}, {})
        system, stored, local = _hadoop_paths(session, path, self._file)
        system.copyFromLocalFile(local, stored)


class _Reader(MLReader):  # type: ignore[misc]
    def __init__(self, kind: type[Stage]) -> None:
        super().__init__()
        self._kind = kind

    def load(self, path: str | os.PathLike[str]) -> Stage:
        path, kind = os.fspath(path), self._kind
        metadata = DefaultParamsReader.loadMetadata(path, self.sparkSession.sparkContext)
        if metadata["class"] != f"{kind.__module__}.{kind.__name__}":
            raise CheckpointError(
                f"{path} holds a {metadata['class']}, not a {kind.__name__}. Load it with that class's load()."
            )
        if metadata["rankwise"] > _VERSION:
            raise CheckpointError(f"{path} was saved by a newer rankwise. Upgrade it to load this {kind.__name__}.")
        with tempfile.TemporaryDirectory() as scratch:
            file = os.path.join(scratch, _FILE)
            system, stored, local = _hadoop_paths(self.sparkSession, path, file)
            system.copyToLocalFile(stored, local)
            state = torch.load(file, map_location="cpu", weights_only=False)
        stage = kind()
        stage._resetUid(metadata["uid"])
        stage._set(**state["params"])
        for name, value in state["attributes"].items():
            setattr(stage, name, value)
        return stage


def _hadoop_paths(session: SparkSession, folder: str, local: str) -> tuple[Any, Any, Any]:
    """Hadoop copies a file of any size, where a DataFrame of its bytes would have to fit spark.driver.maxResultSize."""
    path = session.sparkContext._jvm.org.apache.hadoop.fs.Path
    stored = path(folder, _FILE)
    return stored.getFileSystem(session._jsparkSession.sessionState().newHadoopConf()), stored, path(local)
