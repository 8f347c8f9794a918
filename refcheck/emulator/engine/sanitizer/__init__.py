"""The native checks: shadow memory, vector clocks, and PTX's memory model."""
