"""Races the layers against PyTorch, eager and compiled, all from Python."""

import argparse
import json
import re
from collections.abc import Callable, Iterator
from itertools import product

import rankops_torch  # noqa: F401
import torch
import torch.nn.functional as F
from torch import Tensor

from training_step import race
from turns import give_pytorch_its_best_form

ops = torch.ops.rankops
Layer = Callable[..., Tensor]

# Each layer's function of (x, y, weight, bias), by rankops and by PyTorch.
LAYERS: dict[str, tuple[Layer, Layer]] = {
    "layer_norm": (ops.layer_norm, lambda x, y, w, b: F.layer_norm(x + y, w.shape, w, b)),
    "activation": (lambda x, y, *_: ops.activation(x, y), lambda x, y, *_: x * y),
    "activation gelu": (
        lambda x, y, *_: ops.activation(x, y, None, "gelu"),
        lambda x, y, *_: F.gelu(x) * y,
    ),
    "activation silu": (
        lambda x, y, *_: ops.activation(x, y, None, "silu"),
        lambda x, y, *_: F.silu(x) * y,
    ),
    "token mixing": (
        lambda x, _, w, b: ops.layer_norm(x, x.transpose(0, 2), w, b, 2),
        lambda x, _, w, b: F.layer_norm(x + x.transpose(0, 2), w.shape, w, b),
    ),
}
SHAPES = [(3200, 64), (200, 832), (100_000, 128)]
MIXED_SHAPES = [(16, 200, 16, 4), (16, 1024, 16, 4)]


def call_of(layer: Layer, args: list[Tensor], grad: Tensor) -> Callable[[Tensor], object]:
    if not args[0].requires_grad:
        return lambda _: layer(*args)
    return lambda _: torch.autograd.grad(layer(*args), args, grad, allow_unused=True)


def races(wanted: str) -> Iterator[dict[str, object]]:
    for (layer, (ours, eager)), trains in product(LAYERS.items(), (False, True)):
        for shape, threads in product(MIXED_SHAPES if "mixing" in layer else SHAPES, (1, 2)):
            passes = "both passes" if trains else "forward"
            name = f"pytorch/{layer} {passes}/{shape}/threads:{threads}"
            if not re.search(wanted, name):
                continue
            torch.set_num_threads(threads)
            torch.compiler.reset()  # its kernels are made for one shape and one number of threads
            row = shape[len(shape) // 2 :]
            args = [torch.randn(each, requires_grad=trains) for each in (shape, shape, row, row)]
            grad = torch.randn(shape)
            own = call_of(ours, args, grad)
            ratios = {}
            for form, peer in ("eager", eager), ("compiled", torch.compile(eager, dynamic=False)):
                theirs = call_of(peer, args, grad)
                torch.testing.assert_close(own(grad), theirs(grad), rtol=0.01, atol=0.01)
                steps = max(1, 2_000_000 // grad.numel())
                time, ratios[form] = race(torch.empty(1), own, theirs, steps)
            yield {"name": name, "real_time": time, "PyTorch": min(ratios.values()), **ratios}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", help="the JSON file to write, if any race matches")
    parser.add_argument("--filter", default=".", help="a regular expression for the races' names")
    args = parser.parse_args()
    give_pytorch_its_best_form()
    if rows := list(races(args.filter)):
        with open(args.results, "w", encoding="utf-8") as file:
            json.dump({"benchmarks": rows}, file, indent=1)


if __name__ == "__main__":
    main()
