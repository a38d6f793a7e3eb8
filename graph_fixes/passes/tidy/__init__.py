"""Passes that make a graph smaller and plainer, on any target."""
