"""Opening and downloading the checkpoints that recipes name."""
