"""The base classes of the environment APIs that the probe knows, and how it wraps their methods."""

from __future__ import annotations

from .imports import after_import

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any

    # Takes the original method, the env, and the call's positional and keyword arguments.
    Interceptor = Callable[[Any, Any, "tuple[Any, ...]", "dict[str, Any]"], Any]

ENV_CLASSES = {
    "gymnasium.core": "Env",
    "gymnasium.vector.vector_env": "VectorEnv",
    "gym.core": "Env",
    "gym3.env": "Env",
    "envpool.python.envpool": "EnvPoolMixin",
    "stable_baselines3.common.vec_env.base_vec_env": "VecEnv",
}
FunctionType, MethodType = type(after_import), type(after_import.__get__(0))


def _call_unchanged(method: Any, env: Any, arguments: Any, options: Any) -> Any:
    return method(env, *arguments, **options)


_interceptor: Interceptor = _call_unchanged


class InterceptedMethod:
    """Stands in for a method of an env class, and passes each call to the interceptor.

    It is an object and not a closure because cloudpickle copies a class that `__main__` defines
    together with the globals of its functions, and the probe's globals cannot be pickled.
    """

    # While this is set, calls skip the interceptor. One step of a vector env makes dozens of them.
    is_suspended = False

    def __init__(self, method: Any) -> None:
        self.__wrapped__ = method
        for attribute in ("__name__", "__qualname__", "__doc__", "__annotations__"):
            setattr(self, attribute, getattr(method, attribute))
        vars(self).update(vars(method), __wrapped__=method)

    def __get__(self, env: Any, owner: type | None = None) -> Any:
        return self if env is None else MethodType(self, env)

    def __call__(self, env: Any, /, *arguments: Any, **options: Any) -> Any:
        if InterceptedMethod.is_suspended:
            return self.__wrapped__(env, *arguments, **options)
        return _interceptor(self.__wrapped__, env, arguments, options)


def intercept_env_calls(method_names: Iterable[str], interceptor: Interceptor) -> None:
    """Send calls of these methods to `interceptor`, for every env class, defined now or later."""
    global _interceptor
    _interceptor = interceptor

    def on_import(module: Any) -> None:
        if root := getattr(module, ENV_CLASSES[module.__name__], None):
            _wrap_class_tree(root, [name for name in method_names if hasattr(root, name)])

    for module_name in ENV_CLASSES:
        after_import(module_name, on_import)


def _wrap_class_tree(root: Any, method_names: list[str]) -> None:
    def wrap(env_class: Any) -> None:
        for name in method_names:
            method = getattr(env_class, name)
            if type(method) is FunctionType:
                setattr(env_class, name, InterceptedMethod(method))
        for subclass in type.__subclasses__(env_class):
            wrap(subclass)

    def on_subclass(env_class: Any, **options: Any) -> None:
        super(root, env_class).__init_subclass__(**options)
        wrap(env_class)

    wrap(root)
    root.__init_subclass__ = classmethod(on_subclass)
