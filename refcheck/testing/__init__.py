"""Helpers for pytest, and the parts of the plugin that `refcheck_pytest` loads when needed."""

from refcheck.testing.cases import case_tests

__all__ = ["case_tests"]
