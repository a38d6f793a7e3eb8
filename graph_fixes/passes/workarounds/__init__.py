"""Passes for faults of some library releases. Each has a row in `graph_fixes.quirks`."""
