"""Runs the tests of on_two_processes.py under torchrun."""

from pathlib import Path


def test_on_two_processes(torchrun):
    tests = Path(__file__).with_name("on_two_processes.py")
    output = torchrun("-m", "pytest", "--quiet", "--exitfirst", "-p", "no:cacheprovider", tests)
    assert output.count(" passed") == 2
