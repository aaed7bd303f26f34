"""Python imports this at start-up when its folder is on PYTHONPATH, which ranks inherit under every launcher.

It waits for ``import torch``, so that helper processes which never use torch stay quick.
"""

import sys
from importlib.machinery import PathFinder, SourceFileLoader


class TorchWithStandIn(SourceFileLoader):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        spec = PathFinder.find_spec(name, path) if name == "torch" else None
        if spec is not None:
            spec.loader = cls(name, spec.origin)
        return spec

    def exec_module(self, module):
        from tests.stand_in import library

        library.load()  # torch asks once, while it is imported, whether anything provides CUDA
        super().exec_module(module)

        from tests.stand_in import cuda, nccl

        cuda.install()
        nccl.install()


sys.meta_path.insert(0, TorchWithStandIn)
