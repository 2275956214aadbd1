"""`lockstep selftest`, which docs/selftest.md describes.

The checks train in other processes, so that the command outlives whatever crashes or hangs. A
"rehearsal" is a selftest on CPUs, with smaller models.

works, recovers, figures   the checks, in one module for each part that the command can run
main, runner, report       the command line, the deadlines and the output
check, sandbox, machine    what a check uses: its results, its cluster and the devices
reference                  the comparison with plain PyTorch
cnn, benchmark, unchanged  the training scripts, which use `models` and `ddp`
processes, stacks          ending processes, and showing where they hang
"""
