"""Launches an autotuned kernel with no timing. A user's GPU may pick any configuration."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.errors import OutOfResources, PTXASError

from refcheck.emulator.current import hosting_session

# What Triton's autotuner takes for a configuration that does not suit the GPU.
_UNFIT = OutOfResources, CompileTimeAssertionFailure, PTXASError


@contextlib.contextmanager
def _only(tuner: Any, config: Any) -> Iterator[Any]:
    """A copy of the autotuner, so that the user's own remembers no choice."""
    run, single = hosting_session().triton, copy.copy(tuner)
    single.configs = [config]
    settings = ", ".join(f"{name}={value}" for name, value in config.all_kwargs().items())
    run.configuration = f"{tuner.base_fn.__name__} with {settings}".replace(", num_ctas=1", "")
    try:
        yield single
    finally:
        run.configuration = None


def run_autotuned(real: Callable[..., Any], tuner: Any, *args: Any, **kwargs: Any) -> Any:
    """In place of `Autotuner.run`, which is `real`."""
    if len(tuner.configs) == 1:
        return real(tuner, *args, **kwargs)
    tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
    configs: Sequence[Any] = tuner.prune_configs(kwargs)
    for config in configs:
        with _only(tuner, config) as single, contextlib.suppress(*_UNFIT):
            tuner.best_config = config
            return real(single, *args, **kwargs)
