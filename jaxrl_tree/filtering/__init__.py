"""Recursive estimation, with predict apart from update. It knows nothing of families or of DHP.

`kalman` has the Gaussian filter, `two_stage` a state filtered under a parameter that is still being guessed,
`adaptation` the noise levels that are learned while filtering, and `coverage` the widths of intervals.
`gaussian_sum` weighs rival hypotheses, and `bank` is the driver that keeps them in fixed slots.
"""
