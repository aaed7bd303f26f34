"""The conformance kit: does a strategy give the result that one process gives?"""

from rankwise.testing.kit import ConformanceError, Report, Result, check_strategy

__all__ = ["ConformanceError", "Report", "Result", "check_strategy"]
