"""What the suites have in common: figures, rounds, and the reports made from them."""

from .cpu import CpuMeter
from .figures import Figure, Target, at_least, at_most, wanted
from .rounds import interleave, medians, percentile

__all__ = ["CpuMeter", "Figure", "Target", "at_least", "at_most", "interleave", "medians", "percentile", "wanted"]
