"""Check a kernel over many sizes: draw, run, shrink, report."""
