"""A GPU's used memory as the driver sees it, so that both sides' contexts and libraries count."""

import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from shutil import which

QUERY = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]


@contextmanager
def sampled(wanted: bool) -> Iterator[list[int]]:
    """Fills the list with every GPU's bytes, twice a second. Other programs' memory counts too."""
    used: list[int] = []
    done = threading.Event()

    def sample() -> None:
        while wanted and which(QUERY[0]):
            words = subprocess.run(QUERY, capture_output=True, text=True, check=False).stdout
            used.extend(int(word) << 20 for word in words.split() if word.isdigit())
            if done.wait(0.5):
                return

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield used
    finally:
        done.set()
        thread.join()
