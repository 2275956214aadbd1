"""Runs a script for a worker: in forks of a template process, with snapshots, or both.

Nothing here imports PyTorch or the engine by itself. Start reading at `main`:

  preload    finds the libraries that a script imports first, and imports them if that is safe
  template   serves the worker's requests for forks
  script     runs a script as the `python` command would
  following  runs it with `_snapshots`, and has its modules rewritten as they load
  rewriting  makes a module's loops visible
"""
