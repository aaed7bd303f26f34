"""``torch.cuda`` for the stand-in. All work is done when its call returns, so streams and events order nothing."""

import os
import time
import uuid
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import torch

from tests.stand_in.library import load

CARDS = [uuid.uuid5(uuid.NAMESPACE_OID, f"stand-in {index}") for index in range(8)]
SYNC_DEBUG_MODES = {"default": 0, "warn": 1, "error": 2}
native = load()
opened = SimpleNamespace(by=None, cards=None)


def visible_cards():
    """As in CUDA, the list ends at its first bad entry, and is fixed once a device has been opened."""
    if opened.by is not None:
        return opened.cards
    if (entries := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return CARDS
    names = {name: card for index, card in enumerate(CARDS) for name in (str(index), f"GPU-{card}")}
    cards = [names.get(entry.strip()) for entry in entries.split(",")]
    return cards[: cards.index(None)] if None in cards else cards


def open_devices():
    if opened.by not in (None, os.getpid()):
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")
    if not (cards := visible_cards()):
        raise RuntimeError("No CUDA GPUs are available")
    opened.by, opened.cards = os.getpid(), cards
    native.set_device_count(len(cards))


def index_of(device=None):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return native.get_device() if index is None else index


def card_of(device):
    open_devices()
    if index_of(device) >= len(opened.cards):
        raise RuntimeError("CUDA error: invalid device ordinal")
    return opened.cards[index_of(device)]


def current_device():
    open_devices()
    return native.get_device()


def exchange_device(index):
    if index < 0:
        return -1
    card_of(index)
    previous = native.get_device()
    native.set_device(index)
    return previous


def properties(device=None):
    size = {"total_memory": 80 * 2**30, "multi_processor_count": 132}
    return SimpleNamespace(name="stand-in", uuid=card_of(device), major=9, minor=0, **size)


def nothing(*args, **kwargs):
    return None


class Event:
    __init__ = wait = synchronize = nothing
    recorded = 0.0

    def record(self, stream=None):
        self.recorded = time.perf_counter()

    def query(self):
        return True

    def elapsed_time(self, end):
        return 1000 * (end.recorded - self.recorded)


class Stream(torch.Stream):
    __init__ = wait_stream = wait_event = nothing

    def __new__(cls, device=None, *args, **kwargs):
        return super().__new__(cls, 0, index_of(device), 1)  # the stream's id, its device, and CUDA's type number

    def record_event(self, event=None):
        return event or Event()

    def synchronize(self):
        torch.ops.stand_in.host_waits("Stream.synchronize")


def bytes_of(storage):
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def install_storages():
    """A CPU build compiles the CUDA branch out of these three."""
    resize_elsewhere = torch.UntypedStorage.resize_

    def resize(storage, size):
        if storage.device.type != "cuda":
            return resize_elsewhere(storage, size)
        native.resize_storage(storage._cdata, size)
        return storage

    def restore(storage, location):
        return bytes_of(storage).to(location).untyped_storage() if location.startswith("cuda") else None

    torch.UntypedStorage.resize_ = resize
    torch.UntypedStorage.clone = lambda storage: bytes_of(storage).clone().untyped_storage()
    torch.serialization.register_package(1, nothing, restore)


def install():
    # Each name gets a function of its own: torch._dynamo refuses one function under two names.
    for name in ("synchronize", "empty_cache", "set_rng_state", "manual_seed", "set_per_process_memory_fraction"):
        setattr(torch.cuda, name, lambda *args, **kwargs: None)
    vars(torch.cuda).update(
        is_available=lambda: bool(visible_cards()),
        device_count=lambda: len(visible_cards()),
        _lazy_init=open_devices,
        is_initialized=lambda: opened.by == os.getpid(),
        current_device=current_device,
        set_device=lambda device: exchange_device(index_of(device)),
        _exchange_device=exchange_device,
        _maybe_exchange_device=partial(exchange_device),
        get_device_properties=properties,
        is_bf16_supported=lambda including_emulation=True: True,
        is_current_stream_capturing=lambda: False,
        get_rng_state=lambda device=None: torch.get_rng_state(),  # the CPU's generator serves every device
        set_sync_debug_mode=lambda mode: native.set_sync_debug_mode(SYNC_DEBUG_MODES.get(mode, mode)),
        memory_allocated=lambda device=None: native.live_bytes(index_of(device)),
        max_memory_allocated=lambda device=None: native.peak_bytes(index_of(device)),
        reset_peak_memory_stats=lambda device=None: native.reset_peak(index_of(device)),
        memory_stats=lambda device=None: {},
        Event=Event,
        Stream=Stream,
        current_stream=lambda device=None: Stream(device),
        default_stream=lambda device=None: Stream(device),
        stream=lambda stream: nullcontext(),
    )
    vars(torch.cuda.nvtx).update(range_push=nothing, range_pop=nothing)
    torch.accelerator.current_stream = lambda device=None: Stream(device)
    torch._C._cuda_clearCublasWorkspaces = nothing
    install_storages()
