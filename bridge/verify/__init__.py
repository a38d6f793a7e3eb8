"""Shows that the graph and the engine match the reference, or names the stage at fault."""

from bridge.verify.verifier import Verifier

__all__ = ["Verifier"]
