"""What torch has no equal of: modules, losses, update rules and learning rate policies.

These files import only torch, the standard library and one another. A port copies the top-level
definitions that it needs, so a name is defined only once, here or in a fork's nn.py. This file
imports nothing, since the log tools use `schedules` without torch.
"""
