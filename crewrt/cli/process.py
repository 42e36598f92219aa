"""Settings for a process that is ours and lives long. The library changes none of these."""

import gc
import sys


def prepare_process() -> None:
    import logging

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    # A full collection stops every stream, for a quarter of a second at 1,000 runs. This makes them rare and shorter.
    gc.freeze()
    gc.set_threshold(10_000)
    if sys.platform != "win32":
        import resource

        # The usual 1,024 open files are fewer than a client and a model request for each run.
        now, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 65_536 if most == resource.RLIM_INFINITY else min(most, 65_536)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(now, wanted), most))
