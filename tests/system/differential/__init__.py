"""Random training programs, run under Lockstep with faults and in plain PyTorch without.

layers.py and program.py make a program from a seed. reference.py and trainer.py train it, and
checks.py compares the two.
"""
