"""Turns the engine's calls into the `for` loops that the user writes.

A "body" is the user's code within `for step in ...`, which applies that step's gradient.

driver            the generators of epochs and steps, and what happens when one is left early
engine            the native loop's lock and lifetime
passes            the user's loss functions, as the engine's passes of a step
loss_scaling      the GradScaler of fp16
update_detector   whether the last body has applied its step
"""
