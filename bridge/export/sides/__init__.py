"""Covers the range of sizes with traces, one for each side of the model's branches on sizes."""
