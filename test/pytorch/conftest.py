import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def gloo_with_one_thread(store, rank, size, timeout, **_):
    """Gloo's two threads race when one of them ends a sparse all-reduce: see the guide."""
    options = dist.ProcessGroupGloo._Options()
    options._devices = [dist.ProcessGroupGloo.create_device(interface="lo")]
    options._threads, options._timeout = 1, timeout
    return dist.ProcessGroupGloo(store, rank, size, options)


if dist.is_torchelastic_launched():
    with patch("torch.distributed.distributed_c10d.ProcessGroupGloo", gloo_with_one_thread):
        dist.init_process_group("gloo", timeout=timedelta(minutes=2))


def pytest_sessionfinish():
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    return request.param


@pytest.fixture
def folder(tmp_path):
    """An empty directory, which is the same on all processes."""
    chosen = [str(tmp_path)]
    if dist.is_initialized():
        dist.broadcast_object_list(chosen)
    return Path(chosen[0])


@pytest.fixture
def torchrun(tmp_path):
    """Runs a program on processes that talk on the loopback address, and returns its output."""

    def run(*program, processes=2):
        launcher = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node"
        result = subprocess.run(
            [sys.executable, *launcher.split(), str(processes), *program],
            cwd=tmp_path,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            check=False,
        )
        assert result.returncode == 0, result.stdout
        return result.stdout

    return run
