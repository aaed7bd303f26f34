"""``rankwise verify``: a script's first steps on several ranks, checked against one process.

The ranks run first, and record their batches, gradients and weights. One process then trains on the same batches and
compares as it goes. Both runs are forks that end with the check, so they patch whatever they need, process-wide.
"""
