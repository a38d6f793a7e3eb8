"""The real Triton server and its own client, from the environment of scripts/install-triton."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import sysconfig

import pytest

from bundles import ROOT

VENV = ROOT / ".venv-triton"
SERVER = VENV / "server/pytriton/tritonserver"

needs_triton = pytest.mark.skipif(not SERVER.exists(), reason="run scripts/install-triton first")


def client(action, request):
    """Runs in that environment, since the client needs older libraries than ours."""
    command = [VENV / "bin/python", ROOT / "tests/triton_client.py", action]
    answer = subprocess.check_output(command, input=json.dumps(request), text=True, timeout=240)
    return json.loads(answer)


def install_runtime(repository, folder):
    """An environment such as the Dockerfile makes: the repository's archive, and no torch."""
    subprocess.run([VENV / "bin/python", "-m", "venv", "--without-pip", folder], check=True)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "libraries.pth").write_text(str(VENV / packages.relative_to(folder)))
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-build-isolation"]
    archive = repository / "onnx-bridge-runtime.tar.gz"
    subprocess.run([*pip, "--no-cache-dir", "--target", packages, archive], check=True)


@contextlib.contextmanager
def serving(repository, scratch):
    """Yields the server's address."""
    install_runtime(repository, scratch)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    libraries = [sysconfig.get_config_var("LIBDIR"), str(VENV / "server/nvidia_pytriton.libs")]
    environment = {
        **os.environ,
        "PATH": os.pathsep.join([str(scratch / "bin"), os.environ["PATH"]]),
        "LD_LIBRARY_PATH": os.pathsep.join(libraries),
    }
    command = [
        SERVER / "bin/tritonserver",
        f"--model-repository={repository}",
        f"--backend-directory={SERVER / 'backends'}",
        "--grpc-address=127.0.0.1",
        f"--grpc-port={port}",
        "--allow-http=false",
        "--allow-metrics=false",
        "--exit-timeout-secs=5",
    ]
    settings = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=environment, cwd=scratch, **settings) as server:
        try:
            log = []
            for line in server.stdout:
                log.append(line)
                if "Started GRPCInferenceService" in line:
                    break
            else:
                pytest.fail("".join(log))
            yield f"127.0.0.1:{port}"
        finally:
            server.terminate()
            server.communicate(timeout=60)
