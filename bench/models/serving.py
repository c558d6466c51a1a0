"""Races a request to each model in C++ against ONNX Runtime, OpenVINO and PyTorch."""

import copy
import ctypes
import logging
import os
import re
import tempfile
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from pathlib import Path

import torch  # first, since it needs a newer C++ run-time than the others would load

# isort: split
import onnxruntime
import openvino
from onnxruntime import quantization
from torch import Tensor, nn

import networks
import turns

Scorer = Callable[[], object]  # returns the scores, as a tensor or an array

HISTORY = 300
OPERATORS = "packed_fc", "layer_norm", "sequence_attention"
WIDTHS = {"Cross": (832, 128, 512, 256), "Mixer": (16, 64, 256), "Sequence": (64, 256)}
ODD_WIDTHS = {"Cross": (845, 100, 500, 250), "Mixer": (12, 60, 250), "Sequence": (72, 280)}

# The error of the scores, as a share of their size. The peers' weights have 7 bits, and their
# inputs one scale for a whole batch.
FLOAT_ERROR, OUR_INT8_ERROR, THEIR_INT8_ERROR = 1e-4, 0.06, 0.5


@dataclass
class Request:
    """A model's equivalent graphs in PyTorch, and an input."""

    model: nn.Module
    graphs: dict[str, nn.Module]
    input: Tensor
    is_compiled: bool = False  # torch.compile takes too long for every size


def request_for(name: str, widths: tuple[int, ...], candidates: int) -> Request:
    torch.manual_seed(1)
    model = getattr(networks, name)(*widths).requires_grad_(False)
    if name == "Cross":
        return Request(model, {"": model}, torch.randn(candidates, widths[0]) / 2)
    if name == "Mixer":
        apart = copy.copy(model)
        apart.token_by_token = True
        graphs = {"batched": model, "token by token": apart}
        return Request(model, graphs, torch.randn(widths[0], candidates, widths[1]))
    history = networks.History(HISTORY, candidates)
    ways = {"one mask": history.under_one_mask, "two parts": history.in_two_parts}
    graphs = {way: networks.SequenceRequest(model, history, ways[way]) for way in ways}
    return Request(model, graphs, torch.randn(HISTORY + candidates, widths[0]))


@cache
def library() -> ctypes.CDLL:
    own = ctypes.CDLL(os.environ["RANKOPS_BENCH_MODELS"])
    own.new_server.restype = ctypes.c_void_p
    own.seconds_in.restype = ctypes.c_double
    return own


def tensor_arguments(tensor: Tensor) -> tuple[object, ...]:
    shape = (ctypes.c_int64 * tensor.dim())(*tensor.shape)
    return ctypes.c_void_p(tensor.data_ptr()), shape, tensor.dim()


class Server:
    """The model of library.cpp."""

    def __init__(self, request: Request, count: int, int8: bool, threads: int) -> None:
        self.handle = ctypes.c_void_p(library().new_server(threads, ctypes.c_bool(int8)))
        for name, parameter in request.model.named_parameters():
            library().add_parameter(self.handle, name.encode(), *tensor_arguments(parameter))
        library().make_model(self.handle, type(request.model).__name__.encode())
        self.scores = torch.empty(count)
        outputs = ctypes.c_void_p(self.scores.data_ptr()), ctypes.c_int64(count)
        self.run = partial(library().score, self.handle, *tensor_arguments(request.input), *outputs)

    def __del__(self) -> None:
        library().delete_server(self.handle)

    def shares(self) -> dict[str, float]:
        seconds = {name: library().seconds_in(self.handle, name.encode()) for name in OPERATORS}
        return {f"in {name}": own / sum(seconds.values()) for name, own in seconds.items() if own}


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, input: Tensor) -> None:
        self.batches = iter([{"input": input.numpy()}])

    def get_next(self) -> object:
        return next(self.batches, None)


def export(request: Request, folder: Path, int8: bool) -> dict[str, Path]:
    """Each graph as ONNX files. Weights get 7 bits, on which the peers' AVX2 kernels need not
    saturate, and only products by weights are quantised."""
    files = {}
    for way, graph in request.graphs.items():
        plain, dynamic, calibrated = (folder / f"{way} {at}.onnx" for at in range(3))
        if not plain.exists():
            torch.onnx.export(
                graph,
                (request.input,),
                plain,
                input_names=["input"],
                opset_version=20,
                dynamo=False,
            )
        files[f"{way} float"] = plain
        if not int8:
            continue
        # ONNX Runtime refuses a scale for each column of a batched product.
        settings = {"per_channel": way != "batched", "reduce_range": True}
        quantization.quantize_dynamic(plain, dynamic, **settings)
        quantization.quantize_static(
            plain,
            calibrated,
            Calibration(request.input),
            op_types_to_quantize=["Gemm", "MatMul"],
            activation_type=quantization.QuantType.QUInt8,
            extra_options={"MatMulConstBOnly": True},
            **settings,
        )
        files |= {f"{way} dynamic int8": dynamic, f"{way} calibrated int8": calibrated}
    return files


def onnx_runtime_forms(files: dict[str, Path], input: Tensor, threads: int) -> dict[str, Scorer]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    inputs = {"input": input.numpy()}

    def scorer(file: Path) -> Scorer:
        # This fusion makes the norms slower.
        off = ["SkipLayerNormFusion"]
        session = onnxruntime.InferenceSession(file, options, disabled_optimizers=off)
        return lambda: session.run(None, inputs)[0]

    return {form: scorer(file) for form, file in files.items()}


def openvino_forms(
    files: dict[str, Path], input: Tensor, threads: int, int8: bool
) -> dict[str, Scorer]:
    core = openvino.Core()
    has_bf16 = "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")

    def scorer(file: Path, precision: str) -> Scorer:
        settings = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_PRECISION_HINT": precision,
            "INFERENCE_NUM_THREADS": threads,
            "ENABLE_CPU_PINNING": False,
        }
        request = core.compile_model(file, "CPU", settings).create_infer_request()
        request.set_input_tensor(openvino.Tensor(input.numpy(), shared_memory=True))
        return lambda: request.infer(share_outputs=True)[0]

    return {
        form + " with bf16" * (precision == "bf16"): scorer(file, precision)
        for form, file in files.items()
        for precision in (("f32", "bf16") if int8 and has_bf16 else ("f32",))
        if "dynamic" not in form
    }


def with_int8_weights(graph: nn.Module) -> nn.Module:
    """A copy whose layers run FBGEMM's product, which quantises each batch as it comes."""

    def pack(weight: Tensor, bias: Tensor | None) -> object:
        scales = weight.abs().amax(0) / 127
        codes = torch.quantize_per_channel(weight.T, scales, scales.long() * 0, 0, torch.qint8)
        return torch.ops.quantized.linear_prepack(codes, bias)

    def multiply(packed: list[object], x: Tensor, token: int = 0) -> Tensor:
        if x.dim() == 3:
            return torch.stack([multiply(packed, own, at) for at, own in enumerate(x)])
        return torch.ops.quantized.linear_dynamic(x, packed[token], reduce_range=True)

    graph = copy.deepcopy(graph)
    for layer in graph.modules():
        if isinstance(layer, networks.Dense):
            packed = [pack(layer.weight, layer.bias)]
        elif isinstance(layer, networks.DensePerToken):
            packed = list(map(pack, layer.weight, layer.bias))
        else:
            continue
        layer.forward = partial(multiply, packed)  # type: ignore[method-assign]
    return graph


def pytorch_forms(request: Request, int8: bool) -> dict[str, Scorer]:
    torch.compiler.reset()
    forms: dict[str, nn.Module] = {}
    for way, graph in request.graphs.items():
        forms[f"{way} eager"] = graph
        if request.is_compiled:
            forms[f"{way} compiled"] = torch.compile(
                graph.eval(), options={"freezing": True}, dynamic=False
            )
        if int8:
            forms[f"{way} dynamic int8"] = with_int8_weights(graph)
    return {form: partial(graph, request.input) for form, graph in forms.items()}


def race(request: Request, files: dict[str, Path], int8: bool, threads: int) -> turns.Row:
    torch.set_num_threads(threads)
    truth = next(iter(request.graphs.values()))(request.input)
    ours = Server(request, len(truth), int8, threads)
    ours.run()
    turns.require_close("rankops", ours.scores, truth, OUR_INT8_ERROR if int8 else FLOAT_ERROR)
    peers = {
        "ONNX Runtime": onnx_runtime_forms(files, request.input, threads),
        "OpenVINO": openvino_forms(files, request.input, threads, int8),
        "PyTorch": pytorch_forms(request, int8),
    }
    for peer, forms in peers.items():
        for form, scorer in forms.items():
            tolerance = THEIR_INT8_ERROR if re.search("int8|bf16", form) else FLOAT_ERROR
            turns.require_close(f"{peer}, {form}", torch.as_tensor(scorer()), truth, tolerance)
    best = {peer: turns.fastest(forms) for peer, forms in peers.items()}
    row = turns.race(ours.run, {peer: peers[peer][form] for peer, form in best.items()}, rounds=7)
    label = "; ".join(f"{peer} ran {form.strip()}" for peer, form in best.items())
    return row | ours.shares() | {"label": label}


def races(wanted: str) -> Iterator[turns.Row]:
    warnings.simplefilter("ignore")  # of the exporter and the tracer, about constants in traces
    onnxruntime.disable_telemetry_events()
    logging.disable(logging.WARNING)
    torch.set_grad_enabled(False)
    cases = [("model", WIDTHS, 200), ("sizes", WIDTHS, 10), ("sizes", WIDTHS, 2000)]
    for (group, widths, candidates), model in product([*cases, ("sizes", ODD_WIDTHS, 200)], WIDTHS):
        shape = f"{model}, {candidates} candidates" + ", odd widths" * (widths is ODD_WIDTHS)
        request = request_for(model, widths[model], candidates)
        request.is_compiled = group == "model"
        with tempfile.TemporaryDirectory() as folder:
            for precision in "float", "int8":
                name = f"{group}/request {precision}/{shape}/threads:"
                counts = [threads for threads in (1, 2) if re.search(wanted, f"{name}{threads}")]
                files = export(request, Path(folder), precision == "int8") if counts else {}
                for threads in counts:
                    row = race(request, files, precision == "int8", threads)
                    yield {"name": f"{name}{threads}", **row}


if __name__ == "__main__":
    turns.main(__doc__, races)
