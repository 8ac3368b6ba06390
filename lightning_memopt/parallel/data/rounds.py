"""Says how busy a rank is, in the rounds in which ranks agree on the weights to gather."""

from enum import IntEnum


class Activity(IntEnum):
    FINISHED = 0  # has no batch left
    PAUSED = 1  # is between steps, or about to enter another collective
    WORKING = 2
