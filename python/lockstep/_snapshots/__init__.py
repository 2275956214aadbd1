"""Keeps the state of a script that has its own training loop, and puts it back after a restart.

This is plain Python over a socket to the worker, so it works beside any PyTorch. A *boundary* is
the top of an iteration of the training loop. Start reading at `session`.

  automatic, keep     the two ways in: --snapshots, and lockstep.keep()
  session             what happens at each loop's entry and top: resuming, and taking snapshots
  loops, followed     the script's running loops, and which modules are its own
  schedule, worker    when a snapshot is taken, and the connection to the worker
  witness, files      the check of a resume: a step's fingerprint, and files that hold state
  shard, record       the stored format: one rank's share of a snapshot, and a graph of objects
  capture, restore    from live objects to a record and back, through the classes in `kinds`
  origins             which of a restarted script's objects stand for which in the record
  scopes              the variables of running functions and of modules, as objects
  peers               what a process does when a collective fails
  loaders, randomness what is particular to DataLoader, and to the global random generators
"""
