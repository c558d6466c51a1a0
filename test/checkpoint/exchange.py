"""Exchanges the samples of sample.hpp and feed/model.hpp with Python's safetensors."""

import json
import math
import subprocess
import sys
import tempfile
from pathlib import Path

import safetensors.numpy
import safetensors.torch
import torch
import xxhash

Tensors = dict[str, torch.Tensor]

TENSORS: dict[str, tuple[torch.dtype, list[int]]] = {
    "BOOL": (torch.bool, [2, 3]),
    "U8": (torch.uint8, [5]),
    "U16": (torch.uint16, [2, 3]),
    "U32": (torch.uint32, [1, 2]),
    "U64": (torch.uint64, []),
    "I8": (torch.int8, [3, 0]),
    "I16": (torch.int16, [3]),
    "I32": (torch.int32, [2, 4, 3]),
    "I64": (torch.int64, [4]),
    "F16": (torch.float16, [4, 2]),
    "BF16": (torch.bfloat16, [2, 5]),
    "F32": (torch.float32, [2, 3, 7]),
    "F64": (torch.float64, [3, 2]),
    'größe/"1"\n': (torch.int8, [2]),
}
# The type and width of the rows, and the shape of one row's state.
TABLES: dict[str, tuple[torch.dtype, int, list[int] | None]] = {
    "Sgd": (torch.float32, 3, None),
    "Adagrad": (torch.float64, 2, [2]),
    "RowwiseAdagrad": (torch.float16, 3, []),
    "Adam": (torch.bfloat16, 3, [2, 3]),
    "Ftrl": (torch.float32, 1, [2, 1]),
}
KEYS = [0, 2**64 - 1, *(0x9E3779B97F4A7C15 * (number + 1) % 2**64 for number in range(2, 11))]


def values(dtype: torch.dtype, shape: list[int], generation: int = 1) -> torch.Tensor:
    numbers = ((7 * torch.arange(math.prod(shape)) + 3 * generation) % 101).reshape(shape)
    if dtype == torch.bool:
        return numbers % 2 == 1
    return (numbers - 50 if dtype.is_signed else numbers).to(dtype)


def table(name: str) -> Tensors:
    dtype, width, state = TABLES[name]
    tensors = {
        "keys": torch.tensor(KEYS, dtype=torch.uint64),
        "rows": values(dtype, [len(KEYS), width]),
        "idle_steps": torch.arange(len(KEYS)) % 5,
        "steps": torch.tensor(5),
        "seed": torch.tensor(2**64 - 2, dtype=torch.uint64),
    }
    if state is not None:
        tensors["state"] = values(torch.promote_types(dtype, torch.float32), [len(KEYS), *state], 2)
    return tensors


def require_same(found: torch.Tensor, expected: torch.Tensor, name: str) -> None:
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape), name
    assert found.tolist() == expected.tolist(), name


def open_part(path: Path, listed: dict[str, object]) -> Tensors:
    assert path.stat().st_size == listed["bytes"]
    assert xxhash.xxh3_64_hexdigest(path.read_bytes()) == listed["xxh3"]
    tensors = safetensors.torch.load_file(path)
    with safetensors.safe_open(path, framework="numpy") as file:
        for name, tensor in tensors.items():
            if tensor.dtype != torch.bfloat16:  # which NumPy lacks
                require_same(torch.from_numpy(file.get_tensor(name)), tensor, name)
    return tensors


def check_checkpoint(directory: Path) -> None:
    """Reads it as docs/checkpoint-format.md says."""
    manifest = json.loads((directory / "manifest.json").read_bytes())
    parts = [open_part(directory / part["file"], part) for part in manifest["parts"]]
    assert manifest["tensors"].keys() == TENSORS.keys()
    for name, (dtype, shape) in TENSORS.items():
        axis = manifest["tensors"][name].get("sharded_axis")
        shards = [part[name] for part in parts if name in part]
        assert len(shards) == (1 if axis is None else len(parts))
        whole = shards[0] if axis is None else torch.cat(shards, axis)
        require_same(whole, values(dtype, shape), name)
    for name in TABLES:
        assert manifest["tables"][name]["optimizer"] == name
        keys = [key for part in parts for key in part[f"{name}.keys"].tolist()]
        order = [KEYS.index(key) for key in keys]
        assert sorted(order) == list(range(len(KEYS)))
        for column, expected in table(name).items():
            stored = f"{name}.{column}"
            if expected.ndim == 0:
                require_same(parts[0][stored], expected, stored)
            else:
                require_same(
                    torch.cat([part[stored] for part in parts]),
                    torch.stack([expected[row] for row in order]),
                    stored,
                )


def check_feed(directory: Path) -> None:
    """Reads it as docs/feed-format.md says."""
    text = (directory / "manifest.json").read_bytes()
    manifest = json.loads(text)
    assert xxhash.xxh3_64_hexdigest(text[31:]) == manifest["xxh3"]
    files = (open_part(directory / part["file"], part) for part in manifest["parts"])
    rows: Tensors = {}
    for listed in manifest["sets"]:
        parts = [next(files) for _ in range(listed["parts"])]
        for part in parts if "follows" in listed else []:
            for key in part["items.dropped_keys"].tolist():
                rows.pop(str(key), None)
        for part in parts:
            rows |= zip(map(str, part["items.keys"].tolist()), part["items.rows"], strict=True)
    weight = torch.cat([part["weight"] for part in parts], 1)
    require_same(weight, torch.arange(3.0, 13).reshape(2, 5), "weight")

    steps = {key: key % 8 if key % 8 <= 3 else 0 for key in range(128)}
    kept = {key: step for key, step in steps.items() if step == 0 or key // 8 % 3 != 0}
    assert rows.keys() == set(map(str, kept))
    due = torch.tensor([[step, key, -1.5, 0] for key, step in kept.items()])
    found = torch.stack([rows[str(key)] for key in kept])
    require_same(found, torch.ops.quantized.embedding_bag_byte_prepack(due), "items")


def check_loads(program: str, folder: Path) -> None:
    tensors = {name: values(*form) for name, form in TENSORS.items()}
    tensors |= {f"Sgd.{column}": tensor for column, tensor in table("Sgd").items()}
    ignored = {"float8": torch.ones(3).to(torch.float8_e4m3fn), "complex": torch.ones(2) * 1j}
    signed_keys = {"Sgd.keys": tensors["Sgd.keys"].view(torch.int64)}
    safetensors.torch.save_file(
        tensors | ignored | signed_keys, folder / "torch.safetensors", metadata={"format": "pt"}
    )
    subprocess.run([program, "load-sample", folder / "torch.safetensors"], check=True)

    arrays = {name: tensor.numpy() for name, tensor in tensors.items() if name != "BF16"}
    safetensors.numpy.save_file(arrays, folder / "numpy.safetensors")
    subprocess.run(
        [program, "load-sample", folder / "numpy.safetensors", "without-bf16"], check=True
    )


def main(program: str) -> None:
    check_checkpoint(Path(__file__).parent / "version-1")
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([program, "save-sample", folder], check=True)
        check_checkpoint(Path(folder))
        check_loads(program, Path(folder))
        subprocess.run([program, "publish-sample", Path(folder) / "feed"], check=True)
        check_feed(Path(folder) / "feed")
    check_feed(Path(__file__).parent.parent / "feed" / "version-1")
    print(f"safetensors {safetensors.__version__} reads our files, and we read its")


if __name__ == "__main__":
    main(sys.argv[1])
