"""What the learning of hyperparameters needs from kernels: their structure and gradients."""
