"""A simulated H100. Import it before torch; it patches the process.

`torch.compile` runs whole on fake "cuda" tensors: Dynamo, autograd, tensorcse, Inductor's Triton
scheduler and its generated wrapper. No kernel runs, so there are no values and no library
workspaces. What shows is that it compiles, the bytes that a step holds, and each call that would
fail on a real device. It needs g++ and triton.
"""

# ruff: noqa: E402

import ast
import ctypes
import hashlib
import importlib.metadata
import importlib.util
import re
import subprocess
import sys
import tempfile
import types
import warnings
from pathlib import Path
from unittest import mock

import platformdirs


def _load_device_hooks() -> None:
    if "torch" in sys.modules:
        raise ImportError("fakecuda has to be imported before torch")
    source, root = Path(__file__).with_suffix(".cpp"), importlib.util.find_spec("torch").origin
    include, lib = (Path(root).with_name(name) for name in ("include", "lib"))
    key = repr((source.read_text(), root, importlib.metadata.version("torch")))
    folder = platformdirs.user_cache_path("tensorcse", ensure_exists=True)
    library = folder / f"fakecuda-{hashlib.sha256(key.encode()).hexdigest()[:16]}.so"
    if not library.exists():
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            built = Path(scratch, library.name)
            command = ["g++", "-std=c++20", "-shared", "-fPIC", f"-I{include}", source, "-o", built]
            links = [f"-L{lib}", f"-Wl,-rpath,{lib}", "-Wl,--no-as-needed", "-lc10", "-ltorch_cpu"]
            subprocess.run([*command, *links], check=True)
            built.replace(library)
    for each in (*lib.glob("libtorch_cuda.so"), library):
        ctypes.CDLL(str(each))


_load_device_hooks()

import torch
import torch.utils._triton

torch.utils._triton.has_triton = lambda **_: True  # before others import these by name
torch.utils._triton.triton_hash_with_backend = lambda: "simulated"

H100 = types.SimpleNamespace(
    name="H100",
    major=9,
    minor=0,
    multi_processor_count=132,
    warp_size=32,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    total_memory=80 << 30,
    L2_cache_size=50 << 20,
    shared_memory_per_block_optin=232448,
    gcnArchName="",
)


def _answer(owner: object, **answers: object) -> None:
    for name, value in answers.items():
        setattr(owner, name, lambda *args, _value=value, **keywords: _value)


_answer(torch.cuda, get_device_properties=H100, get_device_capability=(9, 0))
_answer(torch.cuda, get_device_name=H100.name, is_bf16_supported=True)
_answer(torch.cuda, current_device=0, _exchange_device=0, _maybe_exchange_device=0)
_answer(torch.cuda, _lazy_init=None, set_device=None, synchronize=None, set_rng_state=None)
_answer(torch.cuda, get_rng_state=torch.zeros(16, dtype=torch.uint8))
_answer(torch.cuda, is_current_stream_capturing=False)
_answer(torch.accelerator, current_accelerator=None, is_available=False)
_answer(torch.cuda.amp.common, amp_definitely_not_available=False)
torch.autograd.set_multithreading_enabled(False)

import triton
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import compile_fx, config, graph, output_code
from torch._inductor.fx_passes import joint_graph, pad_mm
from torch._inductor.runtime import triton_helpers
from torch._inductor.select_algorithm import extern_kernels
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget

from benchmarks.yardsticks import cuda_demands
from models.attention_kernels import attend

FAULTS: list[str] = []
"""The calls that a real device would refuse, crash on, or get wrong."""
TIMED_BYTES: list[int] = []
"""For each product that Inductor would time while compiling, the size of its real tensors."""

_answer(CudaInterface.Worker, get_device_properties=H100)
_answer(CudaInterface, get_compute_capability=90)
_answer(triton_helpers, set_driver_to_gpu=None)
_answer(output_code, maybe_realign_inputs=None)
compile_fx.cudagraphify = lambda model, *args, **keywords: model
config.force_disable_caches = True
warnings.filterwarnings("ignore", "dynamo_pgo force disabled")
triton.runtime.driver.set_active(
    types.SimpleNamespace(get_current_target=lambda: GPUTarget("cuda", 90, 32))
)


def _note_timing(match, left, right, op, input=None) -> bool:
    result = left.numel() // left.shape[-1] * right.shape[-1]
    nbytes = left.element_size() * (left.numel() + right.numel() + result)
    TIMED_BYTES.append(nbytes if isinstance(nbytes, int) else nbytes.node.hint)
    return False


pad_mm._should_pad = _note_timing


class _OnCpu(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        moved = {"device": torch.device("cpu")} if (kwargs or {}).get("device") else {}
        return func(*args, **((kwargs or {}) | moved))


def _fold_on_cpu(self, run=joint_graph.UniformValueConstantFolder.run):
    """Constant folding makes real tensors of one element."""
    with _OnCpu():
        return run(self)


joint_graph.UniformValueConstantFolder.run = _fold_on_cpu

# With a kernel of its own it is no longer composite, as in a CUDA build.
_LIBRARY = torch.library.Library("aten", "IMPL")
if not torch.version.cuda:
    _LIBRARY.impl("_fused_rms_norm", lambda *args: NotImplemented, "CUDA")


def attention(kernel: str):
    """With no GPU, PyTorch cannot choose a kernel, so libraries get this one where it fits."""

    def chosen(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
        settings = attn_mask, dropout_p, is_causal, options.get("scale")
        return attend(kernel, query, key, value, *settings)

    return mock.patch.object(functional, "scaled_dot_product_attention", chosen)


class _TritonKernel:
    """It only checks the pointers that it was compiled to take for aligned."""

    def __init__(self, name: str, source: str, **options: object) -> None:
        places = re.findall(r"\((\d+),\): \[\['tt.divisibility', 16\]", source)
        self._name, self._assumed = name, set(map(int, places))

    def run(self, *args: object, **options: object) -> None:
        for place, arg in enumerate(args):
            if place in self._assumed and torch.is_tensor(arg) and cuda_demands.is_misaligned(arg):
                FAULTS.append(f"{self._name}: argument {place} is misaligned")


class _ExternKernels:
    def __getattr__(self, name: str):
        def call(*args, out=None, **keywords):
            if out is None:
                return getattr(extern_kernels, name)(*args, **keywords)
            FAULTS.extend(cuda_demands.faults(name, args))
            return out

        return call


def _assert_size_stride(tensor, shape, strides, *_) -> None:
    triples = zip(shape, tensor.stride(), strides, strict=True)
    if tuple(tensor.shape) != tuple(shape) or any(n > 1 and a != b for n, a, b in triples):
        FAULTS.append(f"expected {shape} by {strides}, not {tensor.shape} by {tensor.stride()}")


def _assert_alignment(tensor, *_) -> None:
    if cuda_demands.is_misaligned(tensor):
        FAULTS.append(f"a result of shape {tensor.shape} is misaligned")


def _reinterpret(tensor, shape, strides, offset=0):
    return tensor.detach().as_strided(shape, strides, tensor.storage_offset() + offset)


def _allocator(device: str):
    return lambda shape, strides, dtype: torch.empty_strided(
        shape, strides, dtype=dtype, device=device
    )


_STUBS = {
    "async_compile": types.SimpleNamespace(
        triton=_TritonKernel,
        wait=lambda scope: None,
        cpp_pybinding=lambda *args, **keywords: lambda *args: None,
    ),
    "empty_strided_cuda": _allocator("cuda"),
    "empty_strided_cpu": _allocator("cpu"),
    "get_raw_stream": lambda index: 0,
    "assert_size_stride": _assert_size_stride,
    "assert_size_stride_grouped": lambda *each: list(
        map(_assert_size_stride, *each[:3], strict=True)
    ),
    "assert_tensor_metadata": _assert_size_stride,
    "assert_alignment": _assert_alignment,
    "reinterpret_tensor": _reinterpret,
    "copy_if_misaligned": lambda tensor: tensor,
    "extern_kernels": _ExternKernels(),
}


def _load_wrapper(self, wrapper):
    """Inductor's generated module, with the stubs in place of what it imports."""
    text = wrapper.value
    for name in _STUBS:
        text = re.sub(rf"(?m)^( *)({name} = .*|from \S+ import .*\b{name})$", r"\1pass", text)
    module = types.ModuleType("simulated")
    vars(module).update(_STUBS, **self.constants, __file__=__file__, key="simulated")
    tree = ast.parse(text)
    # Newer releases define their kernels in the module itself, and older ones in strings.
    kernels = [n for n in tree.body if isinstance(n, ast.FunctionDef) and n.decorator_list]
    vars(module).update({n.name: _TritonKernel(n.name, ast.unparse(n)) for n in kernels})
    tree.body = [node for node in tree.body if node not in kernels]
    exec(compile(tree, "<wrapper>", "exec"), vars(module))
    self.cache_key, self.cache_path, self.cache_linemap = "simulated", __file__, []
    return module


graph.GraphLowering._compile_to_module_lines = _load_wrapper


class _Watcher:
    """Of the outermost calls in a step. Those within them only work out shapes."""

    def __init__(self, dispatch) -> None:
        self._dispatch, self._depth, self.peak = dispatch, 0, 0
        self._held: dict[int, tuple[StorageWeakRef, int]] = {}

    def __call__(self, func, types, args=(), kwargs=None):
        self._depth += 1
        try:
            result = self._dispatch(func, types, args, kwargs or {})
        finally:
            self._depth -= 1
        if not self._depth:
            FAULTS.extend(cuda_demands.faults(func.__name__.partition(".")[0], args))
            self._count(_storages(result), _storages((args, kwargs)))
        return result

    def _count(self, made: dict, given: dict) -> None:
        self._held = {key: each for key, each in self._held.items() if not each[0].expired()}
        for key in made.keys() - given.keys():
            self._held.setdefault(key, (StorageWeakRef(made[key]), made[key].nbytes()))
        self.peak = max(self.peak, sum(nbytes for _, nbytes in self._held.values()))


def _storages(values: object) -> dict:
    tensors = (each for each in tree_leaves(values) if isinstance(each, FakeTensor))
    storages = (each.untyped_storage() for each in tensors if each.fake_device.type == "cuda")
    return {storage._cdata: storage for storage in storages}


_DEVICE = FakeTensorMode(allow_non_fake_inputs=True)  # higher-order operators refuse a subclass


def peak_mib(step) -> float:
    """The most new memory that the second of two steps holds."""
    with _DEVICE:
        step()
        with mock.patch.object(_DEVICE, "dispatch", watcher := _Watcher(_DEVICE.dispatch)):
            step()
    return watcher.peak / 2**20


def on_gpu(tensor: torch.Tensor) -> torch.Tensor:
    """A fake one of the same shape and strides."""
    with _DEVICE:
        fake = _allocator("cuda")(tensor.shape, tensor.stride(), tensor.dtype)
        if isinstance(tensor, torch.nn.Parameter):
            return torch.nn.Parameter(fake, tensor.requires_grad)
        return fake.requires_grad_(tensor.requires_grad)


def move_to_gpu(module: torch.nn.Module) -> None:
    """Tied weights stay tied."""
    moved = {each: on_gpu(each) for each in (*module.parameters(), *module.buffers())}
    for owner in module.modules():
        for table in (owner._parameters, owner._buffers):
            table.update({name: moved[old] for name, old in table.items() if old is not None})
