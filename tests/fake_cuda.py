"""Runs the CUDA path without a GPU: tensors on the host are real, and those on cuda:0 have only shapes.

Mixing the two raises, as on a GPU. The device's operations, arithmetic, memory and waits are counted.
"""

import traceback
import weakref
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import yaml
from pytorch_lightning.utilities import move_data_to_device
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from semiseg.acquisition.summaries import _projection
from semiseg.networks.upsampling import _spans
from semiseg.training.ema import update_ema
from semiseg.workflows.signature import find_config
from semiseg.workflows.training_settings import DATA, MODEL

CUDA, aten = torch.device("cuda", 0), torch.ops.aten
WITHOUT_KERNEL = ("empty", "new_empty", "_unsafe_view", "detach", "lift_fresh")
TOTAL_STEPS = 1000


def caller():
    frames = [each for each in traceback.extract_stack() if "/python3" not in each.filename]
    last = [each for each in frames if each.filename != __file__][-1]
    return f"{Path(last.filename).name}:{last.lineno}"


class Device(TorchDispatchMode):
    """Counts what the device does. What the host reads back is zeros."""

    def __init__(self):
        super().__init__()
        self.allocated, self._storages = 0, set()
        self.reset()

    def reset(self):
        self.operations, self.waits = Counter(), Counter()
        self.flops, self.peak = 0, self.allocated

    def record_event(self):
        return SimpleNamespace(synchronize=lambda: self.waits.update(["event"]))

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.namespace == "prim":
            return op(*args, **kwargs)
        target = torch.device(kwargs["device"]).type if kwargs.get("device") else None
        if target != "cuda" and not any(isinstance(each, FakeTensor) for each in tree_leaves((args, kwargs))):
            with unset_fake_temporarily():
                return op(*args, **kwargs)
        if op is aten._to_copy.default and target not in (None, args[0].device.type):
            if not kwargs.get("non_blocking"):
                self.waits[f"{caller()} copies to {target}"] += 1
            if target == "cpu":
                with unset_fake_temporarily():
                    return torch.zeros(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        result = self._guess_what_depends_on_values(op, args)
        if result is None:
            result = op(*args, **kwargs)
        else:
            self.waits[f"{caller()} needs {op}"] += 1
        self._count(op, args, kwargs, result)
        return result

    def _guess_what_depends_on_values(self, op, args):
        if op is aten._local_scalar_dense.default:
            return 1
        if op is aten.bincount.default:
            return args[0].new_empty(args[2], dtype=torch.long)
        if op is aten.nonzero.default:
            return args[0].new_empty((args[0].numel(), args[0].ndim), dtype=torch.long)
        if op is aten.index.Tensor and any(each is not None and each.dtype == torch.bool for each in args[1]):
            return args[0][:0]
        return None

    def _count(self, op, args, kwargs, result):
        name = op.overloadpacket.__name__
        if not op.is_view and not name.startswith(WITHOUT_KERNEL):
            self.operations[name] += 1
        if op.overloadpacket in flop_registry:
            self.flops += flop_registry[op.overloadpacket](*args, **kwargs, out_val=result)
        for tensor in tree_leaves(result):
            if (
                isinstance(tensor, FakeTensor)
                and (store := tensor.untyped_storage())._cdata not in self._storages
            ):
                self._storages.add(store._cdata)
                self.allocated += store.nbytes()
                weakref.finalize(store, self._free, store._cdata, store.nbytes())
        self.peak = max(self.peak, self.allocated)

    def _free(self, storage, size):
        self.allocated -= size
        self._storages.discard(storage)


class Generator(torch.Generator):
    """A real one for CUDA needs a driver."""

    def __new__(cls, device="cpu"):
        self = super().__new__(cls)
        self.place = torch.device(device)
        return self

    def __init__(self, device="cpu"): ...

    device = property(lambda self: self.place)


def flash_attention(query, key, value, attn_mask=None, dropout_p=0.0, **_):
    """Without a card, torch would choose its unfused kernel."""
    inputs = (each.to(value.dtype) for each in (query, key, value))
    return aten._scaled_dot_product_flash_attention(*inputs, dropout_p)[0]


@contextmanager
def fake_cuda():
    device = Device()
    stand_ins = {
        "torch.cuda.amp.common.amp_definitely_not_available": lambda: False,
        "torch.cuda.is_bf16_supported": lambda **_: True,
        "torch.cuda.current_stream": lambda: device,
        "torch.nn.functional.scaled_dot_product_attention": flash_attention,
        "torch.Generator": Generator,
        # Inference mode would hide copies inside composite operations.
        "torch.inference_mode": lambda mode=True: torch.no_grad() if mode else nullcontext(),
    }
    with ExitStack() as stack:
        for name, stand_in in stand_ins.items():
            stack.enter_context(mock.patch(name, stand_in))
        for cache_of_tensors in (_spans, _projection):
            stack.callback(cache_of_tensors.cache_clear)
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        yield stack.enter_context(device)


def move_to_device(module):
    """`Module.to` cannot swap in fake parameters."""
    moved = {}
    for part in module.modules():
        for tensors in (part._parameters, part._buffers):
            for name, old in tensors.items():
                if old is None or isinstance(old, FakeTensor):
                    continue
                if old not in moved:
                    moved[old] = torch.empty_like(old, device=CUDA)
                    if tensors is part._parameters:
                        moved[old] = torch.nn.Parameter(moved[old], old.requires_grad)
                tensors[name] = moved[old]
    module._device = CUDA


@torch.no_grad()
def backward(losses):
    """Autograd's engine asks the driver for streams, so the graph is walked here. It empties `losses`."""
    gradients = {losses[0].grad_fn: {0: torch.ones_like(losses[0])}}
    ready = [losses.pop().grad_fn]
    waiting, unvisited = Counter(), [*ready]
    while unvisited:
        for node, _ in unvisited.pop().next_functions:
            if node is not None:
                waiting[node] += 1
                unvisited += [node] * (waiting[node] == 1)
    while ready:
        ready.sort(key=lambda node: node._sequence_nr())
        node = ready.pop()
        given = gradients.pop(node, {})
        waiting.pop(node, None)
        if hasattr(node, "variable"):
            node.variable.grad = torch.empty_like(node.variable).copy_(given[0])
            continue
        inputs = [given.get(slot) for slot in range(len(node._input_metadata))]
        outputs = node.apply(*inputs) if hasattr(node, "apply") else node(*inputs)
        outputs = outputs if isinstance(outputs, tuple) else [outputs]
        for (child, slot), gradient in zip(node.next_functions, outputs, strict=False):
            if child is None:
                continue
            if gradient is not None:
                wanted, slots = child._input_metadata[slot], gradients.setdefault(child, {})
                gradient = gradient.sum_to_size(wanted.shape).to(wanted.dtype)
                slots[slot] = slots[slot] + gradient if slot in slots else gradient
            waiting[child] -= 1
            ready += [child] * (waiting[child] == 0)


def method_and_batch(config, root, classes=None, encoder=str, **data_settings):
    """A bundled config's method, with random weights, at its last step, and a real batch for that step."""
    settings = yaml.safe_load(find_config(config).read_text())
    for value in settings["model"]["init_args"].values():
        if isinstance(value, dict) and "class_path" in value:
            value["init_args"] |= {"weights": False, "encoder": encoder(value["init_args"]["encoder"])}
    own = {
        name: settings["data"][name]
        for name in settings["data"]
        if name.endswith(("batch_size", "crop_size"))
    }
    method, data = (
        MODEL.instantiate(settings["model"]),
        DATA.instantiate(own | data_settings | {"root": str(root)}),
    )
    data.scan()
    spec = data.spec
    if classes:
        spec = replace(spec, classes=[str(index) for index in range(classes)], class_pixels=[1] * classes)
    method.build(spec).total_steps = TOTAL_STEPS
    method._trainer = SimpleNamespace(accumulate_grad_batches=1, global_step=TOTAL_STEPS - 1, global_rank=0)
    return method, data.training_batches(method.needed_views(TOTAL_STEPS))[TOTAL_STEPS - 1]


def step(method, batch, dtype, device):
    """Leave a step's counts in `device`. The optimiser counts by its memory: it is one fused operation."""
    move_to_device(method)
    batch = move_data_to_device(batch, CUDA)
    trained = {name: weight for name, weight in method.named_parameters() if weight.requires_grad}
    moments = 2 if method.optimizer_name == "adamw" else 1
    optimiser_state = [torch.empty_like(weight) for weight in trained.values() for _ in range(moments)]
    for _ in range(2):  # The first step fills caches.
        method.zero_grad()
        device.reset()
        with torch.autocast("cuda", dtype, cache_enabled=False):  # As Lightning does.
            losses = [method.training_step(batch, 0)]
        backward(losses)
        method.on_before_optimizer_step(None)
        for name, student in method.students.items():
            update_ema(method.teachers[name], student, 0.9)
    del optimiser_state
    assert [name for name, weight in trained.items() if weight.grad is None] == [], "DDP would stop"
