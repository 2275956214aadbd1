"""Brings a job's figures to experiment trackers, whichever trainer leads.

The coordinator records each step, evaluation and call of `log` once, as an event. The leader reads
those events back, writes them to the trackers, and then tells the coordinator how far it has come.
A new leader goes on from there, so an event may arrive twice but is never left out.

    tracking    the Run's part: the id of the trackers' run, and the start and the end
    delivery    a thread that feeds one tracker, and retries when it fails
    writer      what that thread needs of a tracker, and the process in which a library runs

`lockstep.trackers` has the writers for the libraries.
"""
