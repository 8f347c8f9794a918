"""Run a kernel in a worker process, so that a crash or a hang is only a finding."""
