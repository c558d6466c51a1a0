"""Runs the tests of several processes under torchrun. Starting those is slow, so there are few."""

from pathlib import Path

HERE = Path(__file__).parent


def test_on_two_processes_and_their_checkpoint_on_one_and_three(torchrun):
    tests = ["on_two_processes.py", "test_habits.py", "test_saving.py", "test_frameworks.py"]
    options = ["--quiet", "--exitfirst", "--capture=sys", "-p", "no:cacheprovider"]
    output = torchrun("-m", "pytest", *options, *(HERE / name for name in tests))
    assert output.count(" passed") == 2
    assert torchrun(HERE / "on_three_processes.py", processes=3).count("resumed") == 6
