"""Run Python on the stand-in: ``python -m tests.stand_in train.py`` or ``python -m tests.stand_in -m pytest ...``."""

import os
import sys
from pathlib import Path

from tests.stand_in.library import built

here = Path(__file__).resolve().parent
built()  # here, so that no rank spends its timeout waiting for the compiler
path = [str(here / "site"), str(here.parent.parent), os.environ.get("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, path))
os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
