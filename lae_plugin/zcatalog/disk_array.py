"""An array that grows on disk rather than in memory."""

from collections.abc import Callable
from typing import IO

import numpy as np

ScratchFactory = Callable[[], IO[bytes]]  # opens a temporary file


class DiskArray:
    """Rows of one dtype, appended to an open scratch file."""

    def __init__(self, file: IO[bytes], dtype: np.dtype) -> None:
        self.file, self.dtype = file, dtype

    def __len__(self) -> int:
        return self.file.tell() // self.dtype.itemsize

    def append(self, rows: np.ndarray) -> None:
        self.file.write(rows.tobytes())

    def memory_map(self) -> np.ndarray:
        """Memory-map all rows. Release the result early: the pages read count as resident memory until then."""
        self.file.flush()
        return np.memmap(self.file, self.dtype, "r") if len(self) else np.empty(0, self.dtype)
