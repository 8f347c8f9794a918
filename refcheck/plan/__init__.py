"""The parts of a problem: the arguments to run a kernel on, and the results to expect."""
