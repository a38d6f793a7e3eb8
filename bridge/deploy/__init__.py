"""A bundle on its way to production: proving it on the target, and serving it with Triton."""

from bridge.deploy.target import rebuild_bundle, verify_bundle
from bridge.deploy.triton import TritonModel, write_triton_repository

__all__ = ["TritonModel", "rebuild_bundle", "verify_bundle", "write_triton_repository"]
