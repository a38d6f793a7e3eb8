"""Tensors whose size depends on the data, held as a padded tensor and a count for each such axis.

Each module has the rules for one family of operators. The pass is `bounded_sizes`.
"""
