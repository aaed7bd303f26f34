"""Training on Spark's executors: a ``pyspark.ml`` estimator, and the launcher behind ``launcher="spark"``."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

from rankwise.errors import ConfigurationError

if TYPE_CHECKING:
    from rankwise.spark.estimator import Estimator
    from rankwise.spark.model import Model

__all__ = ["Estimator", "Model"]


def require_spark(user: str) -> None:
    for package in ("pyspark", "pyarrow"):
        if find_spec(package) is None:
            raise ConfigurationError(f"{user} needs {package}, which is missing. Run: pip install 'rankwise[spark]'")


def __getattr__(name: str) -> object:
    # On first use, so that the tasks which only write rows to the store do not import torch.
    if name not in __all__:
        raise AttributeError(f"module 'rankwise.spark' has no attribute {name!r}")
    require_spark(f"rankwise.spark.{name}")
    return getattr(import_module(f"rankwise.spark.{name.lower()}"), name)
