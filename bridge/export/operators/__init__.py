"""Operators that torch's exporter cannot export, or exports wrongly, written as simpler ones."""

from bridge.export.operators.rules import Rules

FAMILIES: tuple[Rules, ...] = ()
