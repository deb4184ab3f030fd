"""Models that are linear in the feature space: ridge, GLMs, robust losses, splines and RVMs."""
