from importlib.util import find_spec

from rankwise.launchers.spawn import preload

if find_spec("torch_xla"):
    preload("torch_xla")  # importing it opens no device
