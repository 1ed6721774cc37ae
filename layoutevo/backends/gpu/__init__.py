"""What the back ends for GPUs share: tracing, trials, block shapes and the machine."""
