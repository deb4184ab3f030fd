"""Principal and canonical components."""
