"""Ways to observe the job's calls and imports without changing what they do."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

    Hook = Callable[..., Any]

on_import: list[Callable[[], None]] = []  # called at each search for a module

_disabled_parts = os.environ.get("TRAINMEDIC_PROBE_OFF", "").replace(",", " ").split()
_import_hooks: dict[str, list[Hook]] = {}  # by the name of a module that is not imported yet


def is_enabled(part: str) -> bool:
    """Return whether this part of the probe is on, that is, not named by `--probe-off`."""
    return part not in _disabled_parts


def guarded(hook: Hook) -> Hook:
    """Return `hook` wrapped so that its own errors never reach the job."""

    def call(*args: Any, **kwargs: Any) -> None:
        try:
            hook(*args, **kwargs)
        except Exception as error:
            if _came_from_signal_handler(error):
                raise

    return call


def run_guarded(hook: Hook, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Do as `guarded` does, for a caller that has the arguments packed already."""
    try:
        hook(*args, **kwargs)
    except Exception as error:
        if _came_from_signal_handler(error):
            raise


def _came_from_signal_handler(error: Exception) -> bool:
    """Return whether one of the job's signal handlers raised `error` in the middle of a hook.

    A handler is known by its arguments, among which is the frame that it interrupted.
    """
    entry = error.__traceback__
    while entry is not None and entry.tb_next is not None:
        for value in entry.tb_next.tb_frame.f_locals.values():
            arguments = value if type(value) is tuple else (value,)  # as in `handler(*args)`
            if any(argument is entry.tb_frame for argument in arguments):
                return True
        entry = entry.tb_next
    return False


# Calls


def observe(
    owner: Any,
    name: str,
    before: Hook | None = None,
    after: Hook | None = None,
    failed: Hook | None = None,
) -> None:
    """Call hooks around `owner.name`, if that exists.

    `before(*args)` comes first, and then either `after(result, *args)` or `failed(*args)`. Keyword
    arguments are passed on too, so a hook's parameters need the names of the original's.
    """
    original = getattr(owner, name, None)
    if original is not None:
        replace(owner, name, _wrap(original, before, after, failed))


def observe_instances(
    owner: Any,
    name: str,
    applies_to: Callable[[Any], bool],
    before: Hook | None = None,
    after: Hook | None = None,
    failed: Hook | None = None,
) -> None:
    """Observe a method of the class `owner`, only on the instances that `applies_to` accepts.

    All others get the original. On an instance of a subclass, pybind11 would take the wrapper for
    an override, and call it without end.
    """
    if name in vars(owner):
        wrapper = _wrap(getattr(owner, name), before, after, failed)
        wrapper.__name__ = name
        setattr(owner, name, _SelectiveMethod(vars(owner)[name], wrapper, applies_to))


def observe_builtin(owner: Any, name: str, after: Hook) -> None:
    """Observe a method of a type that is written in C and refuses new attributes."""
    import ctypes
    import gc

    (namespace,) = gc.get_referents(vars(owner))  # the dict behind the read-only proxy
    if name in namespace:
        namespace[name] = _wrap(namespace[name], after=after)
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))


def replace(owner: Any, name: str, function: Any) -> None:
    """Put `function` in the place of `owner.name`, under the same name and signature."""
    original = getattr(owner, name)
    is_builtin_of_module = type(original) is type(len) and type(owner) is type(sys)
    if is_builtin_of_module:
        function = _BuiltinLookalike(function)
    for attribute in ("__module__", "__name__", "__qualname__", "__doc__"):
        if hasattr(original, attribute):
            setattr(function, attribute, getattr(original, attribute))
    if is_builtin_of_module:
        # For pickle: os.waitpid calls itself posix.waitpid, which is still the original.
        function.__module__ = owner.__name__
    function.__wrapped__ = original
    setattr(owner, name, function)


def _wrap(
    original: Hook,
    before: Hook | None = None,
    after: Hook | None = None,
    failed: Hook | None = None,
) -> Hook:
    run = run_guarded  # a wrapper may still be called when Python has emptied this module

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if before is not None:
            run(before, args, kwargs)
        try:
            result = original(*args, **kwargs)
        except BaseException as error:
            # From Python 3.11 this keeps our frame out of the job's tracebacks.
            if error.__traceback__ is not None:
                error.__traceback__ = error.__traceback__.tb_next
            if failed is not None:
                run(failed, args, kwargs)
            raise
        if after is not None:
            run(after, (result, *args), kwargs)
        return result

    return wrapper


class _SelectiveMethod:
    """A descriptor that binds a wrapper for some instances, and the original for the rest."""

    def __init__(self, original: Any, wrapper: Any, applies_to: Callable[[Any], bool]) -> None:
        self._original = original
        self._wrapper = wrapper
        self._applies_to = applies_to

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if instance is not None and self._applies_to(instance):
            return self._wrapper.__get__(instance, owner)
        return self._original.__get__(instance, owner)


class _BuiltinLookalike:
    """A callable that, like a built-in function, does not bind as a method and pickles by name."""

    __qualname__: str

    def __init__(self, function: Hook) -> None:
        self._function = function

    @property
    def __call__(self) -> Hook:  # a property, so that a call adds no frame
        return self._function

    def __reduce__(self) -> str:
        return self.__qualname__


# Imports


def after_import(name: str, hook: Hook) -> None:
    """Call `hook(module)` as soon as the job has imported `name`."""
    if name in sys.modules:
        guarded(hook)(sys.modules[name])
        return
    _import_hooks.setdefault(name, []).append(hook)
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


class _HookingFinder:
    """An import finder that asks the finders after it, and wraps the loader that they choose."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        for hook in on_import:
            hook()
        if name not in _import_hooks:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _HookingLoader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


class _HookingLoader:
    """A loader that runs the real one and then the module's hooks, and leaves no trace on it."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: Any) -> None:
        name = module.__spec__.name
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for hook in _import_hooks.pop(name, ()):
            guarded(hook)(module)


_FINDER = _HookingFinder()


# torch.compile


def hide_from_dynamo(torch: Any) -> None:
    """Keep torch.compile from compiling our hooks when code that it skips calls them."""
    eval_frame: Any = getattr(getattr(torch._C, "_dynamo", None), "eval_frame", None)
    # All wrappers share one code object, and so do all guarded hooks.
    wrapper_code = _wrap(len).__code__
    hook_codes = (guarded(len).__code__, run_guarded.__code__, _SelectiveMethod.__get__.__code__)
    if hasattr(eval_frame, "set_code_exec_strategy"):
        # A strategy is an action for the frame, and one for the frames that it calls. What a
        # wrapper calls is the job's own function, which must still be compiled.
        strategy = eval_frame._FrameExecStrategy
        action = eval_frame._FrameAction
        eval_frame.set_code_exec_strategy(wrapper_code, strategy(action.SKIP, action.DEFAULT))
        for code in hook_codes:
            eval_frame.set_code_exec_strategy(code, strategy(action.SKIP, action.SKIP))
    elif hasattr(eval_frame, "skip_code"):
        for code in (wrapper_code, *hook_codes):
            eval_frame.skip_code(code)


def find_is_tracing(torch: Any) -> Callable[[], bool]:
    """Return torch's test for whether Dynamo is tracing, during which a hook must do nothing."""
    return (
        getattr(getattr(torch, "compiler", None), "is_dynamo_compiling", None)
        or getattr(torch._utils, "is_compiling", None)
        or (lambda: False)
    )
