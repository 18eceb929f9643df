"""What the learners share: Gaussian algebra, small matrix kernels, the scanned loop, argument checks."""
