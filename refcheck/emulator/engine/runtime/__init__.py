"""The handlers that are not arithmetic, and the scheduler, in the native subset of Python."""
