"""Tells whether an exception came from code that a restart skips.

A successor goes on after the last commit. So it repeats a step that has failed, but not what the
loop does between its commit and the next step, such as an evaluation.
"""

import inspect
import sys
import traceback
from types import FrameType

# The line at which each function of a call stack stands.
Lines = dict[tuple[str, str, int], int]


def current_lines() -> Lines:
    """A loop whose generator commits does so after its whole body, whatever the line says."""
    lines, is_iterating = {}, False
    for frame, line in traceback.walk_stack(sys._getframe()):
        lines[_function(frame)] = sys.maxsize if is_iterating else line
        is_iterating = bool(frame.f_code.co_flags & inspect.CO_GENERATOR)
    return lines


def describe(error: BaseException, at_commit: Lines) -> str | None:
    """Returns its type and place, if it was raised further down in the loop than the commit."""
    while error.__context__ is not None:  # A handler's own line says nothing of the loop.
        error = error.__context__
    # `raise error` adds a second entry for its frame, in front of the first.
    for frame, line in dict(traceback.walk_tb(error.__traceback__)).items():
        committed = at_commit.get(_function(frame), line)
        if line != committed:
            place = f"{type(error).__name__} at {frame.f_code.co_filename}:{line}"
            return place if line > committed else None
    return None


def _function(frame: FrameType) -> tuple[str, str, int]:
    """A code object would do as a key, but hashing it at each commit reads all of it."""
    return frame.f_code.co_filename, frame.f_code.co_name, frame.f_code.co_firstlineno
