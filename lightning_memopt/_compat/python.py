"""The interpreter's private APIs."""

import sys
from types import FrameType


def frame_of_thread(thread: int) -> FrameType | None:
    return sys._current_frames().get(thread)
