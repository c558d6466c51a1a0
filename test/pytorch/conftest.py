import os
import subprocess
import sys

import pytest
import torch


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    return request.param


@pytest.fixture
def torchrun(tmp_path):
    """Runs a program on two processes that talk on the loopback address, and returns its output."""

    def run(*program):
        launcher = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
        result = subprocess.run(
            [sys.executable, *launcher.split(), *program],
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
            cwd=tmp_path,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            check=False,
        )
        assert result.returncode == 0, result.stdout
        return result.stdout

    return run
