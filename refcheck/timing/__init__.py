"""Time a kernel that has been validated."""
