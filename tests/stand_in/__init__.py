"""Eight "cuda" devices and an "nccl" back end for a CPU build of torch. docs/gpus.md says what they can show.

``python -m tests.stand_in ARGUMENTS`` is ``python ARGUMENTS`` with the stand-in, in that process and its children.
The name stays "cuda", because torch, Lightning, DeepSpeed and rankwise branch on it.
"""

import sys


def is_loaded():
    """Whether the devices of the torch that this process has imported are the stand-in's."""
    return f"{__name__}.cuda" in sys.modules
