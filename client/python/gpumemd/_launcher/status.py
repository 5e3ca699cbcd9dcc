"""How far a rank has come with a job: a record in a file that it and the launcher both map.

The daemon hears of a job's step only at its host copies, and never of its snapshot's path.
"""

import ctypes
import mmap
import os
import tempfile

# The values of `Status.saving`, in their order. The launcher sets ASKED and RELEASED.
UNASKED, ASKED, WRITING, ANSWERED, RELEASED = range(5)


class Status(ctypes.Structure):
    """The times are those of time.monotonic(), and 0 until the event has happened."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in ("rank", "first_step", "steps_lost", "step")),
        *((name, ctypes.c_int64) for name in ("saving", "saved_step")),
        *((name, ctypes.c_double) for name in ("opened", "first_commit", "last_commit", "closed")),
        ("name", ctypes.c_char * 1024),
        ("snapshot", ctypes.c_char * 4096),
    )

    def publish(self, folder: str) -> "Status":
        """Returns a copy of this one, whose changes the launcher sees."""
        descriptor, path = tempfile.mkstemp(dir=folder)
        with open(descriptor, "wb") as file:
            file.write(bytes(self))
        shared = Status.map(path)
        os.rename(path, f"{path}.status")
        return shared

    @classmethod
    def map(cls, path: str | os.PathLike[str]) -> "Status":
        with open(path, "r+b") as file:
            return cls.from_buffer(mmap.mmap(file.fileno(), 0))
