"""A cluster of processes on this machine, for tests and benchmarks."""

import logging
from contextlib import contextmanager


@contextmanager
def open_local_cluster(workers, **options):
    """A client of so many one-thread workers, with everything bound to the loopback address."""
    from distributed import Client, LocalCluster

    local = {"dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    options = {"threads_per_worker": 1, "silence_logs": logging.CRITICAL, **local, **options}
    with (
        LocalCluster(n_workers=workers, host="127.0.0.1", **options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client
