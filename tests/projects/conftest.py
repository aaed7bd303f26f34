import os

# Each file imports a library that only its own environment has, and scripts/test-projects provides that.
collect_ignore_glob = [] if "RANKWISE_PROJECT" in os.environ else ["test_*.py"]
