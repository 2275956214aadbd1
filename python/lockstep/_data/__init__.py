"""Loads the batches that the engine asks for.

The engine decides which samples form each micro-batch, and a seed for each sample. Those are the
batch's "picks", and a "plan" is a sequence of picks. In this package, a "worker" is one of
DataLoader's processes, and not the daemon on a node.

loader           turns a plan into batches, with or without a DataLoader
loader_workers   the options and the set-up of DataLoader's processes
device_feed      moves the batches to the device
order            adapts the user's sample order to the engine
"""
