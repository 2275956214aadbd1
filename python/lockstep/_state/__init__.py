"""Presents the user's objects to the engine as state, which it sends to joiners and checkpoints.

The engine knows the state as named "parts", each of which is a flat dict of tensors.

serialization      turns any state_dict into such a dict and back
parts              the parts for registered objects and for `Run.values`
optimizer          an optimizer's state_dict, with the parameters of its groups
model              the model's parameters and buffers
model_settings     all else about the model that a loop may change, which includes:
model_structure      tensors that were added, removed, reshaped or tied
model_attributes     plain attributes, such as a dropout's p
module_names       the names of modules and tensors, which torch.compile must not change
pickled_weights    the state_dict in a .pt file, for `init_from`
"""
