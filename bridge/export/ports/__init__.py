"""The inputs that a graph has beyond the call's: the model's state, and a seed for its noise.

With them a call is a plain function of its tensors, which every later stage relies on.
"""
