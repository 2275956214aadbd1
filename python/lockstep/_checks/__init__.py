"""Finds mistakes in a script that would otherwise spoil its result silently.

script_checks         runs the others at the right moments of the loop
data_consistency      data or an order that differs between trainers, or between loads
stream_consistency    the same for a stream
overridden_settings   settings of the script that a checkpoint has overridden
allowed_changes       makes those settings hold instead, if the job allows changes
schedules             replays a scheduler with such settings
script_record         keeps in the state what data and settings are compared with
unregistered_state    objects that change in the loop but are not in the state
metric_objects        metric objects that see only one trainer's batches
shared_variables      tensors that one function of a step leaves for another
reachable_objects     the search for the user's objects, which the last three share
"""
