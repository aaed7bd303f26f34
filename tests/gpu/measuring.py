"""Measurements that work on a real GPU and on the stand-in."""

import warnings
from contextlib import contextmanager
from unittest import mock

import torch

SYNCHRONISING = "called a synchronizing CUDA operation"


@contextmanager
def host_synchronisations():
    """Yields a list, which afterwards holds the ``file:line`` of each call that made the host wait for the device."""
    synchronize = torch.cuda.synchronize

    def announced(*args, **kwargs):  # torch's debug mode reports only the waits that are implicit
        warnings.warn(SYNCHRONISING, stacklevel=2)
        synchronize(*args, **kwargs)

    places = []
    with warnings.catch_warnings(record=True) as heard, mock.patch("torch.cuda.synchronize", announced):
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield places
        finally:
            torch.cuda.set_sync_debug_mode("default")
    places.extend(f"{each.filename}:{each.lineno}" for each in heard if SYNCHRONISING in str(each.message))
