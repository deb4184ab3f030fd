"""Kernels on strings. Letters are Unicode code points, and case counts."""

from mercer.kernels.strings.kmers import GappedKmer, Mismatch, Spectrum
from mercer.kernels.strings.text import BagOfWords, Subsequence, WeightedDegree

__all__ = ["BagOfWords", "GappedKmer", "Mismatch", "Spectrum", "Subsequence", "WeightedDegree"]
