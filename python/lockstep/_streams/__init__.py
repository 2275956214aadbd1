"""Reads data that has no indices, such as a Hugging Face IterableDataset, in resumable lanes.

A stream is a list of shards. Each shard goes through the user's pipeline by itself, with seeds that
follow from the job, so that any process can replay it. A "lane" is a sequence of shards that
supplies one micro-batch of every step, and its "cursor" says where the next micro-batch begins.
The engine commits the cursors with each step, and says which lanes a trainer reads.

shards         what every kind of stream provides, and the protocol for a user's own stream
kinds          recognizes the kind of a stream
hugging_face   splits the pipeline of a `datasets.IterableDataset` into shards
web_dataset    does the same for a WebDataset
lanes          deals the shards to the lanes, and reads a lane from a cursor
readers        runs the lanes, in the trainer or in DataLoader's processes
loader         hands the lanes' batches to the engine
checksum       recognizes a sample, to check that a stream repeats itself
"""
