"""Shows that the graph and the engine give the reference's results, or names the stage that does not."""

from bridge.verify.verifier import Verifier

__all__ = ["Verifier"]
