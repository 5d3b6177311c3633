"""Messages for the person running a job. They go to stderr, and do not break a progress bar."""

import sys

from tqdm import tqdm


def tell(message: str) -> None:
    tqdm.write(message, file=sys.stderr)
