"""Run-time resources: threads, memory, devices and compiled code, and the cost model."""
