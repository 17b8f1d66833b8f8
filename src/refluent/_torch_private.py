"""Every use of PyTorch's private interfaces, so that a new release breaks one file at most."""

from __future__ import annotations

import contextlib
import functools
import sys
import traceback
import weakref
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import _appdirs


def user_cache_folder(name: str) -> str:
    """Where the platform keeps a program's caches."""
    return _appdirs.user_cache_dir(name, appauthor=False)


# Kernel launches: the state of autograd and of torch.func.

_functorch = torch._C._functorch


def profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def transforming() -> bool:
    """Whether a torch.func transform or forward-mode autograd is under way."""
    in_forward_mode = torch.autograd.forward_ad._current_level >= 0
    return in_forward_mode or torch._C._are_functorch_transforms_active()


def tracing() -> bool:
    """Whether PyTorch's operations are being recorded, so that work outside them would be lost."""
    if torch.compiler.is_compiling() or torch._C._get_tracing_state():
        return True
    if torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch):
        return True
    if records_launches():
        return True
    keys = torch._C._TorchDispatchModeKey
    return dispatch_modes_active() and any(
        torch._C._get_dispatch_mode(key) is not None for key in (keys.PROXY, keys.FAKE)
    )


def in_special_mode() -> bool:
    """A quick test that holds wherever `profiling`, `transforming` or `tracing` does, except under
    Dynamo, and in a trace before dispatch, which `likeness` notices."""
    return (
        torch.autograd.profiler._is_profiler_enabled
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._get_tracing_state() is not None
    )


def likeness(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """A quick test of as many arguments: whether they are tensors of the same class, type, device,
    shape, strides and flags as these. It may also fail for other reasons, but not for these."""
    if len({*map(id, tensors)}) < len(tensors):  # Dynamo's guard refuses a tensor that comes twice.
        checks = [likeness([tensor]) for tensor in tensors]
        return lambda *given: all(check(x) for check, x in zip(checks, given, strict=True))
    return _guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def outside_tracing() -> Any:
    return torch.utils._python_dispatch._disable_current_modes()


def constant_when_compiled(function: Any) -> Any:
    """`torch.compiler.assume_constant_result`, without the second that importing Dynamo takes."""
    function._dynamo_marked_constant = True
    return function


@constant_when_compiled
def exporting() -> bool:
    """`torch.compiler.is_exporting`, which in torch 2.11 is true wherever Dynamo traces it."""
    return torch.compiler.is_exporting()


@constant_when_compiled
def jit_tracing() -> bool:
    return torch._C._get_tracing_state() is not None


def break_graph(reason: str) -> None:
    """In code that Dynamo traces. With `fullgraph=True`, it raises an error that gives `reason`."""
    torch._dynamo.graph_break(msg=reason)


def boxed(label: int, value: Any) -> Any:
    """What passes any object to code that is `constant_when_compiled`, which takes only constants.

    Dynamo then compiles for this very object. Of a function it would guard on the code alone.
    """
    if not torch.compiler.is_dynamo_compiling():
        return value
    from torch._dynamo.comptime import comptime

    comptime(_put_in_box)
    return label


def _put_in_box(context: Any) -> None:
    given = context.get_local("value")
    variable = given._i_will_not_complain_if_bc_breaks_VariableTracker().realize()
    if variable.source:
        guards = torch._dynamo.guards
        guards.install_guard(variable.source.make_guard(guards.GuardBuilder.ID_MATCH))
    if variable.source and isinstance(variable, torch._dynamo.variables.UserDefinedObjectVariable):
        value = variable.value
    elif given.is_python_constant():
        value = given.as_python_constant()
    else:
        context.graph_break("A kernel, or a function passed to it, depends on the graph's values.")
    boxes = vars(_dynamo_output()).setdefault("refluent_boxes", {})
    boxes[context.get_local("label").as_python_constant()] = value


def unboxed(box: Any) -> Any:
    return _dynamo_output().refluent_boxes[box] if in_dynamo() else box


def keep_in_graph(one: torch.Tensor) -> None:
    """Stops compilers from dropping, as unused, the operation that made this tensor of one 1."""
    torch.ops.aten._assert_async.msg(one, "")


def _dynamo_output() -> Any:
    """The graph that Dynamo is building on this thread, if any."""
    converter = sys.modules.get("torch._dynamo.symbolic_convert")
    translator = converter and getattr(converter.tls, "current_tx", None)
    return translator and translator.output


def in_dynamo() -> bool:
    """For code that is `constant_when_compiled`: whether it is Dynamo that calls it."""
    return _dynamo_output() is not None


def recompile_unless(holds: Callable[[], bool], reason: str) -> None:
    """Adds a guard to the code that Dynamo is compiling."""

    def python_guard(builder: Any, guard: Any) -> None:
        builder.add_python_lambda_leaf_guard_to_root(["holds()"], [reason], {"holds": holds})

    source = torch._dynamo.source.GlobalStateSource()
    torch._dynamo.guards.install_guard(source.make_guard(python_guard))


def has_pending_assignment(names: Collection[tuple[int, Hashable]]) -> bool:
    """Whether the code that Dynamo has traced so far assigns to one of these, each an owner's `id`
    and a name, or to any NumPy array. Such assignments are put off until the graph runs."""
    variables, output = torch._dynamo.variables, _dynamo_output()
    effects = output.side_effects
    # A global, or a class's attribute, is read through another object than it is assigned to.
    indirect = (
        variables.NewGlobalVariable,
        variables.PythonModuleVariable,
        variables.UserDefinedClassVariable,
    )
    assigned = effects.store_attr_mutations
    anywhere = {name for x in assigned if isinstance(x, indirect) for name in assigned[x]}
    for owner, name in names:
        variable = effects.id_to_variable.get(owner)
        if name in anywhere or name in assigned.get(variable, ()):
            return True
        is_object = isinstance(variable, (variables.UserDefinedObjectVariable, *indirect))
        if variable is not None and not is_object and effects.is_modified(variable):
            return True  # A cell, a list or a dict.
    inputs = output.input_source_to_var.values()
    arrays = [x for x in inputs if isinstance(x, variables.NumpyNdarrayVariable)]
    return any(x.as_proxy().node.meta["example_value"]._version for x in arrays)


def checkpointed_calls() -> Iterator[tuple[Any, bool]]:
    """For each call of `torch.utils.checkpoint` under way: the object that lasts from its forward
    pass to its backward pass, and whether it is being recomputed."""
    in_backward = torch._C._current_graph_task_id() != -1
    if not (in_backward or saving_through_hooks() or inside_autograd_function()):
        return
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__") == "torch.utils.checkpoint":
            name, local = frame.f_code.co_name, frame.f_locals
            if name in ("forward", "backward") and "ctx" in local:  # With `use_reentrant=True`.
                yield local["ctx"], name == "backward"
            elif name == "checkpoint" and "gen" in local:
                yield local["gen"].gi_frame.f_locals["new_frame"], False
            elif name == "unpack_hook" and "frame" in local:
                yield local["frame"], True


def never_compiled(function: Any) -> Any:
    """Keeps Dynamo out of a function that runs eagerly within `torch.compile`, at no cost."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def plain_apply(function: Any) -> Any:
    """An autograd function's `apply`, without the part that looks for torch.func's wrappers."""
    return super(torch.autograd.Function, function).apply


def outer_forward_mode() -> Any:
    """A context in which a `jvp` method's own arithmetic is seen by an enclosing `jvp`."""
    return torch.autograd.forward_ad._set_fwd_grad_enabled(True)


def saving_through_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def _layers(tensor: torch.Tensor) -> list[torch.Tensor]:
    """A tensor, and what each of torch.func's wrappers holds, outermost first."""
    layers = [tensor]
    while _functorch.is_functorch_wrapped_tensor(layers[-1]):
        layers.append(_functorch.get_unwrapped(layers[-1]))
    return layers


def unwrapped(value: Any) -> Any:
    """The tensor with memory that is inside torch.func's wrappers."""
    return _layers(value)[-1] if isinstance(value, torch.Tensor) else value


def root(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that this is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


is_view = torch.Tensor._is_view
increment_versions = torch._C._increment_version


def is_differentiated(tensor: torch.Tensor) -> bool:
    """Whether any transform under way, or autograd itself, may want a derivative in `tensor`."""
    if not tensor.is_floating_point():
        return False
    stack = _functorch.get_interpreter_stack() or ()
    forward = {x.level() for x in stack if x.key() == _functorch.TransformType.Jvp}
    layers = _layers(tensor)
    if any(x.requires_grad or _functorch.maybe_get_level(x) in forward for x in layers):
        return True
    return torch.autograd.forward_ad.unpack_dual(layers[-1]).tangent is not None


def batched_wherever(tensor: torch.Tensor, other: torch.Tensor) -> bool:
    """Whether every vmap that batches `other` batches `tensor` too."""
    mine, theirs = (
        {_functorch.maybe_get_level(x) for x in _layers(y) if _functorch.is_batchedtensor(x)}
        for y in (tensor, other)
    )
    return mine >= theirs


def in_place_obstacle(tensor: torch.Tensor) -> str | None:
    """What `tensor` is, if autograd would refuse to record an in-place operation on it."""
    base = root(tensor)
    if base.is_leaf and base.requires_grad:
        return "a leaf that requires grad" + ("" if base is tensor else ", seen through a view")
    origins = torch._C._autograd.CreationMeta
    if base is not tensor and torch._C._autograd._get_creation_meta(tensor) != origins.DEFAULT:
        return "a view from unbind, split or chunk, or one made while gradients were off"
    return None


def is_watched(tensor: torch.Tensor) -> bool:
    """Whether a hook is waiting for its gradient."""
    return bool(tensor._backward_hooks) or tensor.retains_grad


def keeping_versions(tensors: Sequence[torch.Tensor]) -> Any:
    """A context after which these tensors count as unchanged."""
    return torch.autograd._unsafe_preserve_version_counter(tuple(tensors))


def is_made_by(tensor: torch.Tensor, function: Any) -> bool:
    return isinstance(tensor.grad_fn, function._backward_cls)


backward_pass = torch._C._current_graph_task_id
"""A number for the call of `backward` or `grad` that is under way."""

after_backward_pass = torch.autograd.Variable._execution_engine.queue_callback


def is_run_plainly(node: Any) -> bool:
    """Whether autograd's engine itself runs the node, and nothing looks at what it gives."""
    is_watched = torch.is_grad_enabled() or torch.is_anomaly_enabled() or transforming()
    return not is_watched and torch._C._current_autograd_node() is node


def noting_hooks(function: Any) -> Any:
    """Gives an autograd function's nodes `is_hooked`: whether a hook sees their results."""

    def register_hook(node: Any, hook: Any) -> Any:
        node.is_hooked = True
        return torch._C._FunctionBase.register_hook(node, hook)

    function._backward_cls.is_hooked, function._backward_cls.register_hook = False, register_hook
    return function


def _references(gradients: Sequence[Any]) -> list[tuple[int, ...] | None]:
    """No variable here names a gradient while it is counted, as a debugger would hold it too."""

    def count(k: int) -> tuple[int, ...]:
        storage = torch._C._storage_Use_Count(storage_identity(gradients[k]))
        return sys.getrefcount(gradients[k]), gradients[k]._use_count(), storage

    plain = [
        type(x) is torch.Tensor and not (is_batched_gradient(x) or x.is_sparse) for x in gradients
    ]
    return [count(k) if is_plain else None for k, is_plain in enumerate(plain)]


def _calling_convention() -> int:
    """How often a call holds its argument. It can change while Dynamo watches Python's frames."""

    def count(*arguments: object) -> int:
        return sys.getrefcount(arguments[0])

    return count(*[object()])


class _Probe(torch.autograd.Function):
    """Its backward pass notes the references to a gradient that nothing else holds."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, found: list[Any]) -> torch.Tensor:
        ctx.found = found
        return x.clone()

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> tuple[torch.Tensor, None]:
        ctx.found += _references(incoming)
        return incoming[0].clone(), None


@functools.cache
def _references_of_unshared(convention: int) -> Any:
    """The counts of a gradient that nothing else holds. `convention` is only the cache's key."""

    def probe() -> Any:
        x, found = torch.zeros((), device="cpu", requires_grad=True), list[Any]()
        torch.autograd.grad(_Probe.apply(_Probe.apply(x, found), found), x)
        return found[-1]

    # A new thread has none of the caller's modes, which might hold on to the gradient.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(probe).result()


def vector_jacobian_product(
    seeds: Sequence[tuple[Any, torch.Tensor]], inputs: Sequence[Any], retain_graph: bool
) -> tuple[Any, ...]:
    """`torch.autograd.grad` from outputs paired with cotangents, with None for an unused input.

    That checks the cotangents' shapes in Python, for which it imports SymPy, and so adds up to two
    seconds to a first call. The engine checks them again.
    """
    outputs, cotangents = zip(*seeds, strict=True)
    create_graph = retain_graph and torch.is_grad_enabled()
    return torch.autograd.graph._engine_run_backward(
        outputs, cotangents, retain_graph, create_graph, (*inputs,), True, accumulate_grad=False
    )


def are_unshared(ctx: Any, incoming: Sequence[Any]) -> list[bool]:
    """Which of a `backward(ctx, *incoming)` method's gradients it may change in place."""
    if not is_run_plainly(ctx):
        return [False] * len(incoming)
    counts, alone = _references(incoming), _references_of_unshared(_calling_convention())
    return [
        n == alone and x.is_contiguous() and not x.storage_offset() and not is_implicit(x)
        for x, n in zip(incoming, counts, strict=True)
    ]


def replace_saved_by_copies(node: Any, storage: torch.UntypedStorage) -> None:
    """Gives an autograd node its own copy of what it saved from `storage`, if that is intact."""
    try:
        saved = node.saved_tensors
    except RuntimeError:  # They were freed or overwritten.
        return
    for tensor, raw in zip(saved, node._raw_saved_tensors, strict=True):
        if tensor.untyped_storage() is storage:
            raw.register_hooks(lambda x: x.detach().clone(), lambda x: x)


# Models: the insides of modules and optimisers.

NormWithStatistics = torch.nn.modules.batchnorm._NormBase
"""The base of batch and instance normalisation, of every rank."""

WrappedHook = torch.nn.modules.module._WrappedHook
"""A `load_state_dict` hook, which holds a weak reference to its module."""


jit_trace = torch._C._get_tracing_state
"""The trace that `torch.jit` is recording, or None."""

vendor_library_enabled = torch._C._get_cudnn_enabled
"""`torch.backends.cudnn.enabled`, without the Python around it."""

fp32_precision = torch._C._get_fp32_precision_getter
"""Reads a TF32 switch, such as `("cuda", "matmul")`, without the Python around it."""


class AnyRankBatchNorm(torch.nn.modules.batchnorm._BatchNorm):
    """What PyTorch's utilities know as batch normalisation, less its check of the rank."""

    def _check_input_dim(self, input: torch.Tensor) -> None:
        pass


def copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """Copies many small tensors with few launches."""
    groups: dict[Any, list[int]] = {}
    for index, target in enumerate(targets):
        groups.setdefault((target.dtype, target.is_cpu), []).append(index)
    for chosen in groups.values():
        torch._foreach_copy_([targets[i] for i in chosen], [sources[i] for i in chosen])


def count_of_writes(tensor: torch.Tensor) -> int:
    """Grows with each in-place operation, unless that goes through `.data`."""
    return 0 if tensor.is_inference() else tensor._version


def is_persistent(module: torch.nn.Module, buffer_name: str) -> bool:
    return buffer_name not in module._non_persistent_buffers_set


def has_plain_step(optimizer: Any) -> bool:
    """Whether `step` runs its class's code alone, with no hook and no user's wrapper."""
    every = sys.modules[torch.optim.Optimizer.__module__]
    wrapper = vars(optimizer).get("step")
    return not (
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or every._global_optimizer_pre_hooks
        or every._global_optimizer_post_hooks
        or (wrapper is not None and not hasattr(wrapper, "_wrapped_by_lr_sched"))
    )


def rebind_scheduler_watch(optimizer: Any) -> None:
    """A scheduler wraps its optimiser's `step`. In a copy, that wrapper would step the original."""
    if not hasattr(vars(optimizer).get("step"), "_wrapped_by_lr_sched"):
        return
    reference = weakref.ref(optimizer)

    def step(*args: Any, **kwargs: Any) -> Any:
        target: Any = reference()
        target._opt_called = True
        return type(target).step(target, *args, **kwargs)

    vars(step)["_wrapped_by_lr_sched"] = True
    optimizer.step = step


def raw_stream_getter() -> Callable[[int], int]:
    """A function from a GPU's index to its current stream's handle, with no `Stream` object."""
    return torch._C._cuda_getCurrentRawStream


def is_implicit(tensor: torch.Tensor) -> bool:
    """Whether its values are not those in its memory, as autograd's zeros and negations can be."""
    return tensor._is_zerotensor() or tensor.is_neg()


def map_batched_gradients(function: Callable[..., Any], tensors: list[Any]) -> list[torch.Tensor]:
    """Calls `function` on each sample of what `is_grads_batched` made, and batches its results."""
    batched = next(x for x in tensors if is_batched_gradient(x))
    # PyTorch's own count of the level is not kept on the threads that run a GPU's backward pass.
    levels = (
        k for k in range(64) if not is_batched_gradient(torch._remove_batch_dim(batched, k, 1, 0))
    )
    if (level := next(levels, None)) is None:
        raise NotImplementedError("Batched gradients cannot be nested. Use torch.func.vmap.")
    count = len(torch._remove_batch_dim(batched, level, 1, 0))
    samples = zip(*(torch._remove_batch_dim(x, level, count, 0) for x in tensors), strict=True)
    results = zip(*(function(sample) for sample in samples), strict=True)
    return [torch._add_batch_dim(torch.stack(result), 0, level) for result in results]


def is_wrapper_subclass(tensor: torch.Tensor) -> bool:
    """Whether Python code handles its operations, so that it may have no memory of its own."""
    return torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)


# Recurrent cells: tracing ATen operations, and what modules keep to themselves.

CAST = torch.ops.aten._to_copy.default

ARGUMENTS_ARE_VALID = torch._is_all_true
"""What `torch.distributions` asks of a mask, to raise an error if the answer is no."""

SAFE_SOFTMAX = torch.ops.aten._safe_softmax
"""Attention's softmax, which gives zeros where every feature is masked out."""

OPERATORS_MODULE = "torch._ops"
"""From where the dispatcher calls the Python functions that implement operators."""

DISPATCHING_MODULES = ("torch._library", "torch._ops", "torch.utils._", "torch.autograd.grad_mode")
"""The prefixes of the modules whose code runs because a cell is being traced."""

MODULE_BOOKKEEPING = frozenset(vars(torch.nn.Module())) - {"training"}
"""The attributes that every module has for PyTorch's own use."""

_HOOK_TABLES = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
MODULE_TABLES = "_parameters", "_buffers", "_modules", *_HOOK_TABLES
"""The attributes behind `module_tables` and `hook_tables`."""


class DispatchMode(torch.utils._python_dispatch.TorchDispatchMode):
    """Sees each ATen operation. Unlike its base it does not import Dynamo, which takes seconds."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def require(holds: torch.Tensor, message: str) -> None:
    """Raises `RuntimeError` unless `holds`. A GPU is not waited for, and fails by an assertion."""
    torch._assert_async(holds, message)


class UnobtrusiveMode(DispatchMode):
    """One that only watches real tensors, so that code need not act differently under it."""


def dispatch_modes_active() -> bool:
    """Whether a mode is on, other than a lone unobtrusive one."""
    count = torch._C._len_torch_dispatch_stack()
    return count > 1 or (
        count == 1 and not isinstance(torch._C._get_dispatch_stack_at(0), UnobtrusiveMode)
    )


def are_modes_ignored() -> bool:
    """Whether a dispatch mode would see nothing, as under `no_dispatch`."""
    return torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.Python)


def function_modes_active() -> bool:
    """Whether a `TorchFunctionMode` is on, other than the one that sets the default device."""
    return torch._C._len_torch_function_stack() > 0 and not all(
        type(mode).__module__ == "torch.utils._device"
        for mode in torch.overrides._get_current_function_mode_stack()
    )


def inside_autograd_function() -> bool:
    """Whether the forward of an `autograd.Function` is running. `no_grad` does not count."""
    return not torch._C._is_fwd_grad_enabled()


def is_batched_gradient(tensor: torch.Tensor) -> bool:
    """Whether `is_grads_batched` made this tensor."""
    return _functorch.is_legacy_batchedtensor(tensor)


def storage_identity(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def mutates(op: Any) -> bool:
    return op._schema.is_mutable


def named_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """All the arguments of a call to an ATen operation, defaults included."""
    declared = op._schema.arguments
    defaults = {x.name: x.default_value for x in declared if x.has_default_value()}
    return defaults | {x.name: value for x, value in zip(declared, args, strict=False)} | kwargs


def module_tables(module: torch.nn.Module) -> tuple[dict[str, Any], ...]:
    """A module's own parameters, buffers and submodules: much quicker than its attributes."""
    return module._parameters, module._buffers, module._modules


def recurrent_weights(layer: torch.nn.RNNBase) -> list[torch.Tensor]:
    """`all_weights`, flattened, and several times as quick."""
    parameters: Any = layer._parameters
    return [
        parameters[x] if x in parameters else getattr(layer, x) for x in layer._flat_weights_names
    ]


def hook_tables(module: torch.nn.Module) -> list[dict[int, Any]]:
    """Those of the hooks that calling a module runs or sets up, global ones included."""
    every = torch.nn.modules.module
    return [
        *map(vars(module).__getitem__, _HOOK_TABLES),
        every._global_forward_pre_hooks,
        every._global_forward_hooks,
        every._global_backward_pre_hooks,
        every._global_backward_hooks,
    ]


def module_hooks(module: torch.nn.Module) -> list[Any]:
    return [hook for table in hook_tables(module) if table for hook in table.values()]


def hooked_weight(hook: Any) -> str:
    """The attribute that a pruning or weight-norm hook recomputes."""
    return getattr(hook, "_tensor_name", None) or hook.name


def without_compiling() -> Any:
    """A context in which compiled functions run as they were written. It does not load Dynamo."""
    if "torch._dynamo" not in sys.modules or torch._C._dynamo.eval_frame.get_eval_frame_callback():
        return contextlib.nullcontext()
    return torch.compiler.set_stance("force_eager")


# The runtime: making tensors and calling operations with little work on the host.

_guards: Any = torch._C._dynamo.guards

reinterpret = _guards._reinterpret_tensor
"""`(tensor, shape, strides, offset)`: like `as_strided`, but unknown to autograd and to modes. The
offset counts from the tensor's first element."""

copy_each = torch._foreach_copy_
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
without_autocast = torch._C._DisableAutocast
outside_transforms = torch._C._DisableFuncTorch
without_innermost_mode = torch.utils._python_dispatch._pop_mode_temporarily


def allocator(device: torch.device) -> Callable[..., torch.Tensor]:
    """The quickest function from a shape, strides and a dtype to an empty tensor on a device."""
    if device.type == "cpu":
        return _guards._empty_strided_cpu
    if torch.cuda.device_count() == 1:  # It takes the current device.
        return _guards._empty_strided_cuda
    return lambda shape, strides, dtype: torch.empty_strided(
        shape, strides, dtype=dtype, device=device
    )


def with_own_storage(tensor: torch.Tensor) -> torch.Tensor:
    """The same elements, through a new storage that starts at the first of them."""
    start = tensor.storage_offset() * tensor.itemsize
    storage = tensor.untyped_storage()[start:]
    return tensor.new_empty(0).set_(storage, 0, tensor.shape, tensor.stride())


def unwrapped_operation(function: Any) -> Any:
    """An ATen operation without the Python around it. Any other function as it is."""
    return function._op if isinstance(function, torch._ops.OpOverload) else function


def written_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    if not op._schema.is_mutable:
        return []
    named = named_arguments(op, args, kwargs)
    return [named[x.name] for x in op._schema.arguments if x.alias_info and x.alias_info.is_write]


# Steps on whole tensors.

CHECKS_OF_VALUES = ("_assert_async", "_linalg_check_errors")

is_zero_tensor = torch.Tensor._is_zerotensor


def is_composite(op: Any) -> bool:
    """Whether an operation is only a composition of others."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return op.namespace == "aten" and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


def decomposition_of(op: Any) -> Callable[..., Any] | None:
    return torch._decomp.decomposition_table.get(op)


@functools.cache
def out_of_place(op: Any) -> Any:
    """The operation that gives what this one writes to its first argument, or None."""
    name = op.overloadpacket.__name__.removesuffix("_")
    name = name.replace("__i", "__") + "_" if name.startswith("__i") else name
    packet, takes = getattr(torch.ops.aten, name, None), _argument_types(op)
    overloads = (getattr(packet, x) for x in packet.overloads()) if packet else ()
    return next((x for x in overloads if not mutates(x) and _argument_types(x) == takes), None)


def _argument_types(op: Any) -> list[str]:
    return [str(x.type) for x in op._schema.arguments]


def has_fake(op: Any) -> bool:
    """Whether an operator can give its results' shapes without running."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "Meta")


def convolution_settings() -> tuple[Any, ...]:
    deterministic = torch._C._get_cudnn_deterministic(), torch._C._get_deterministic_algorithms()
    return fp32_precision("cuda", "conv"), vendor_library_enabled(), deterministic


def in_forward_mode() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


APPLY_FUNCTION = vars(torch.autograd.Function)["apply"].__func__.__code__
"""The code that runs for each use of an `autograd.Function`, which takes `cls` and `args`."""


def records_launches() -> bool:
    """Whether a cell is being traced by a mode that takes a kernel's launch as an operator."""
    count = torch._C._len_torch_dispatch_stack()
    return count > 0 and getattr(torch._C._get_dispatch_stack_at(count - 1), "sees_launches", False)


def functionalising() -> bool:
    stack = _functorch.get_interpreter_stack() or ()
    return any(x.key() == _functorch.TransformType.Functionalize for x in stack)


@contextlib.contextmanager
def above_autograd() -> Iterator[None]:
    """Lets the body of an operator record a graph of its own."""
    keys, guard = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with contextlib.ExitStack() as stack:
        for name in (
            "AutogradFunctionality",
            "AutogradOther",
            "AutogradNestedTensor",
            "ADInplaceOrView",
        ):
            stack.enter_context(guard(getattr(keys, name), False))
        yield
