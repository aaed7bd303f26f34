"""The process-wide settings that a spawned rank takes over from its caller."""

from __future__ import annotations

import logging
import multiprocessing
import os
import random
import sys
import warnings
from contextlib import suppress
from operator import attrgetter

import torch

# Older spellings first: setting one also sets the newer ones.
_TORCH_FLAGS = (
    "backends.cudnn.enabled",
    "backends.cudnn.benchmark",
    "backends.cudnn.deterministic",
    "backends.cudnn.allow_tf32",
    "backends.fp32_precision",
    "backends.cuda.matmul.fp32_precision",
    "backends.cudnn.conv.fp32_precision",
    "backends.cudnn.rnn.fp32_precision",
    "backends.mkldnn.matmul.fp32_precision",
    "backends.cuda.matmul.allow_fp16_reduced_precision_reduction",
    "backends.cuda.matmul.allow_bf16_reduced_precision_reduction",
)
_threads_variable_at_import = os.environ.get("OMP_NUM_THREADS")


class Inheritance:
    """Made in the caller, and restored in the rank."""

    def __init__(self) -> None:
        numpy = sys.modules.get("numpy")
        self._python_random = random.getstate()
        self._numpy_random = numpy.random.get_state() if numpy else None
        self._torch_seed, self._torch_random = torch.initial_seed(), bytes(torch.get_rng_state().tolist())
        self._dtype = torch.get_default_dtype()
        self._determinism = torch.get_deterministic_debug_mode()
        self._anomalies = torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()
        self._matmul, self._flags = _matmul_precision(), {path: _flag(path) for path in _TORCH_FLAGS}
        self._threads = _threads()
        self._start_method = multiprocessing.get_start_method(allow_none=True)
        self._sharing = torch.multiprocessing.get_sharing_strategy()
        self._filters = [
            (action, message, module, line, kind.__module__, kind.__qualname__)
            for action, message, kind, module, line in warnings.filters
            if isinstance(kind, type)
        ]
        loggers = {"": logging.root, **logging.root.manager.loggerDict}
        self._levels = {name: each.level for name, each in loggers.items() if isinstance(each, logging.Logger)}
        self._logging_disabled = logging.root.manager.disable
        self._handlers = [found for handler in logging.root.handlers if (found := _describe(handler))]

    def restore(self) -> None:
        """Everything, in a rank that has imported the script and unpickled its work."""
        self._restore_torch()
        self._restore_warnings()
        self._restore_logging()
        self.restore_after_fork()

    def restore_after_fork(self) -> None:
        """What even a fork loses."""
        multiprocessing.set_start_method(self._start_method, force=True)
        random.setstate(self._python_random)
        if self._numpy_random is not None:
            import numpy

            numpy.random.set_state(self._numpy_random)

    def _restore_torch(self) -> None:
        if torch.backends.cuda.is_built():
            torch.cuda.manual_seed_all(self._torch_seed)  # takes effect when the device is opened
        torch.set_rng_state(torch.tensor(list(self._torch_random), dtype=torch.uint8))
        torch.set_default_dtype(self._dtype)
        torch.set_deterministic_debug_mode(self._determinism)
        torch.set_anomaly_enabled(*self._anomalies)
        torch.multiprocessing.set_sharing_strategy(self._sharing)
        if self._threads != torch.get_num_threads():
            torch.set_num_threads(self._threads)
        if self._matmul not in (None, _matmul_precision()):
            torch.set_float32_matmul_precision(str(self._matmul))
        for path, value in self._flags.items():
            if value not in (None, _flag(path)):
                owner, _, name = path.rpartition(".")
                setattr(attrgetter(owner)(torch), name, value)

    def _restore_warnings(self) -> None:
        warnings.resetwarnings()
        for action, message, module, line, home, name in self._filters:
            with suppress(KeyError, AttributeError):  # a category of a library that this rank has not imported
                kind = attrgetter(name)(sys.modules[home])
                warnings.filters.append((action, message, kind, module, line))  # type: ignore[attr-defined]

    def _restore_logging(self) -> None:
        for name, level in self._levels.items():
            if level or name in logging.root.manager.loggerDict or not name:
                logging.getLogger(name).level = level
        logging.disable(self._logging_disabled)  # also drops the loggers' cached decisions
        for target, level, formatter in [] if logging.root.handlers else self._handlers:
            standard = target in ("stdout", "stderr")
            handler = (
                logging.StreamHandler(getattr(sys, target)) if standard else logging.FileHandler(target, delay=True)
            )
            handler.setLevel(level)
            handler.setFormatter(formatter)
            logging.root.addHandler(handler)


def _describe(handler: logging.Handler) -> tuple[str, int, logging.Formatter | None] | None:
    """The handlers that ``basicConfig`` and Hydra make. Others cannot be rebuilt in another process."""
    formatter = handler.formatter if type(handler.formatter) is logging.Formatter else None
    if type(handler) is logging.FileHandler:
        return handler.baseFilename, handler.level, formatter
    if type(handler) is logging.StreamHandler and handler.stream in (sys.stdout, sys.stderr):
        return "stdout" if handler.stream is sys.stdout else "stderr", handler.level, formatter
    return None


def _threads() -> int:
    asked = os.environ.get("OMP_NUM_THREADS", "")
    is_for_ranks = asked != _threads_variable_at_import and asked.isdecimal() and int(asked) > 0
    return int(asked) if is_for_ranks else torch.get_num_threads()


def _matmul_precision() -> str | None:
    with suppress(RuntimeError):  # torch refuses the older question once the newer flags were set
        return torch.get_float32_matmul_precision()
    return None


def _flag(path: str) -> object:
    with suppress(RuntimeError, AttributeError):
        return attrgetter(path)(torch)
    return None
