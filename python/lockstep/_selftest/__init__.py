"""`lockstep selftest`, which docs/selftest.md describes.

The checks are in `works`, `recovers` and `figures`. They train in other processes, which run `cnn`
or `benchmark`, so that the command outlives whatever crashes or hangs.
"""
