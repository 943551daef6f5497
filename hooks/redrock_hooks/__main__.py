"""``python -m redrock_hooks``: the host's `rrdesi`, or `rrdesi_mpi` under a launcher, whichever scripts are on PATH."""

import sys

from redrock_hooks.cli.main import main
from redrock_hooks.parallel.mpi import get_launcher_rank_count

if __name__ == "__main__":
    sys.exit(main(mpi=get_launcher_rank_count() > 1))
