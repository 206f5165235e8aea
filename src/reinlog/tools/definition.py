"""A function with the facts that the loop needs in order to run it safely."""

import asyncio
import contextvars
import inspect
import re
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import update_wrapper
from typing import Any, Generic, Literal, ParamSpec, TypedDict, TypeVar, Unpack, overload

from reinlog.errors import ConfigError
from reinlog.events import Json
from reinlog.tools.context import AnyContext
from reinlog.tools.signature import read_signature, underlying

P = ParamSpec("P")
R = TypeVar("R")

_LEGAL_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")


class ToolOptions(TypedDict, total=False):
    name: str
    description: str
    schema: Any
    read_only: bool
    idempotent: bool
    polling: bool
    timeout: float
    retries: int


class Tool(Generic[P, R]):
    """Made by `@tool`. Calling it calls the function, so it can still be tested as one."""

    def __init__(
        self,
        function: Callable[P, R],
        *,
        name: str = "",
        description: str = "",
        schema: Any = None,
        read_only: bool = False,
        idempotent: bool = False,
        polling: bool = False,
        timeout: float = 120,
        retries: int = 2,
    ) -> None:
        plain = underlying(function)
        update_wrapper(self, plain, updated=())
        self.function = function
        self.name = name or getattr(plain, "__name__", type(plain).__name__)
        if not _LEGAL_NAME.fullmatch(self.name):
            raise ConfigError(f"Tool name {self.name!r} must be 1 to 64 ASCII letters, digits, _ or -. Pass name=.")
        if not isinstance(timeout, (int, float)) or not timeout > 0:
            raise ConfigError(f"Tool {self.name}: timeout must be a number of seconds above 0.")
        if inspect.isgeneratorfunction(plain) or inspect.isasyncgenfunction(plain):
            raise ConfigError(f"Tool {self.name}: a tool returns its result; it cannot be a generator.")
        if inspect.isfunction(function) and function.__code__.co_varnames[: function.__code__.co_argcount][:1] == (
            "self",
        ):
            raise ConfigError(f"Tool {self.name}: for a method, wrap the bound one: tool(shop.{self.name}, ...).")
        docstring, self._shape, self._context_name = read_signature(function, self.name, schema)
        self.spec: Json = {
            "name": self.name,
            "description": description or docstring,
            "input_schema": self._shape.schema,
        }
        self.effect: Literal["none", "idempotent", "once"] = (
            "none" if read_only else "idempotent" if idempotent else "once"
        )
        self.polling = polling
        self.timeout = timeout
        self.retries = 0 if self.effect == "once" else retries
        self._is_async = inspect.iscoroutinefunction(function)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<Tool {self.name}>"

    def validate(self, arguments: Json) -> Json:
        """The function's keyword arguments. Raises Invalid."""
        validated: Json = self._shape.validate(arguments)
        return validated

    async def invoke(self, arguments: Json, context: AnyContext) -> Any:
        function: Callable[..., Any] = self.function
        if self._context_name:
            arguments = arguments | {self._context_name: context}
        result = function(**arguments) if self._is_async else await _in_own_thread(lambda: function(**arguments))
        return await result if inspect.isawaitable(result) else result


AnyTool = Tool[..., Any]


def _in_own_thread(work: Callable[[], R]) -> "asyncio.Future[R]":
    """Not in a pool: a tool that hangs must neither starve other calls nor keep the process from exiting."""
    future: Future[R] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except (StopIteration, SystemExit) as error:  # neither can pass through asyncio
                future.set_exception(RuntimeError(repr(error)))
            except BaseException as error:
                future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True).start()
    return asyncio.wrap_future(future)


@overload
def tool(function: Callable[P, R], /, **options: Unpack[ToolOptions]) -> Tool[P, R]: ...
@overload
def tool(**options: Unpack[ToolOptions]) -> Callable[[Callable[P, R]], Tool[P, R]]: ...
def tool(function: Callable[..., Any] | None = None, /, **options: Unpack[ToolOptions]) -> Any:
    """Make a function a tool. Unless it is marked `read_only` or `idempotent`, it never runs twice for one call.

    Args:
        name: The name that the model sees. By default the function's.
        description: By default the docstring.
        schema: A JSON Schema or Pydantic model for the arguments. By default they come from the signature.
        read_only: It changes nothing, so it may run beside other such calls and be retried.
        idempotent: Running it again with the same `ToolContext.idempotency_key` is harmless.
        polling: Repeating it is normal, so the loop guard leaves it alone.
        timeout: Seconds for one attempt.
        retries: More attempts after a lost connection, for a read-only or idempotent tool.
    """
    return Tool(function, **options) if function else lambda function: Tool(function, **options)
