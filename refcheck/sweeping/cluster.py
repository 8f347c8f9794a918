"""An executor on a Dask cluster."""

import contextlib
import logging
from collections.abc import Iterator
from concurrent.futures import Executor

from refcheck.errors import UnsupportedError, UsageError

_PATIENCE_SECONDS = 10


@contextlib.contextmanager
def connected(address: str) -> Iterator[Executor]:
    try:
        import dask
        from distributed import Client
    except ImportError:
        raise UnsupportedError(
            "--scheduler needs Dask; install refcheck with its extra 'dask'"
        ) from None
    if not address.strip():
        raise UsageError("--scheduler is empty; give an address such as tcp://HOST:8786")
    # Dask's own setting counts if it is the shorter.
    setting = dask.utils.parse_timedelta(dask.config.get("distributed.comm.timeouts.connect"))
    seconds = min(setting, _PATIENCE_SECONDS)
    # Dask logs with a traceback what it goes on to raise.
    logging.disable(logging.CRITICAL)
    try:
        client = Client(address, timeout=seconds, set_as_default=False)
    except Exception as error:
        raise UsageError(
            f"--scheduler {address} cannot be reached ({error}); give the address that "
            "`dask scheduler` printed"
        ) from None
    finally:
        logging.disable(logging.NOTSET)
    with contextlib.closing(client):
        try:
            client.wait_for_workers(1, timeout=seconds)
        except TimeoutError:
            raise UsageError(
                f"--scheduler {address} has no worker; start one with `dask worker {address}`"
            ) from None
        yield client.get_executor()
