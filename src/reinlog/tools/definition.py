"""A function with the facts that the loop needs in order to run it safely."""

import inspect
from collections.abc import Callable
from functools import update_wrapper
from typing import Any, Generic, NamedTuple, ParamSpec, Self, TypedDict, TypeVar, Unpack, overload

from reinlog.errors import ConfigError
from reinlog.events import Effect, Json
from reinlog.policy.workspace import Workspace
from reinlog.threads import call_off_loop
from reinlog.tools.context import AnyContext
from reinlog.tools.declaration import LEGAL_NAME, aliases_in, with_aliases, without_combinations
from reinlog.tools.schemas import Invalid
from reinlog.tools.signature import read_signature, underlying

P = ParamSpec("P")
R = TypeVar("R")


class Assessment(NamedTuple):
    effect: Effect
    reason: str = ""  # for the audit log
    refused: bool = False
    stoppable: bool = False  # an interrupted call is over, and `ToolContext.output` is its result
    local: bool = False  # its effects are on the workspace alone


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

    is_external = False  # its calls are handed out, and their results come by mail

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
        if not LEGAL_NAME.fullmatch(self.name):
            raise ConfigError(f"Tool name {self.name!r} must be 1 to 64 ASCII letters, digits, _ or -. Pass name=.")
        if not isinstance(timeout, (int, float)) or not timeout > 0:
            raise ConfigError(f"Tool {self.name}: timeout must be a number of seconds above 0.")
        if not isinstance(retries, int) or retries < 0:
            raise ConfigError(f"Tool {self.name}: retries must be a whole number, 0 or more.")
        if inspect.isgeneratorfunction(plain) or inspect.isasyncgenfunction(plain):
            raise ConfigError(f"Tool {self.name}: a tool returns its result; it cannot be a generator.")
        if next(iter(inspect.signature(function).parameters), None) == "self":
            raise ConfigError(f"Tool {self.name}: for a method, wrap the bound one: tool(shop.{self.name}, ...).")
        docstring, self._shape, self._context_name = read_signature(function, self.name, schema)
        shown = without_combinations(self._shape.schema)
        self._aliases = {} if self.is_external else aliases_in(shown)  # a client expects its own names
        self.spec: Json = {
            "name": self.name,
            "description": description or docstring,
            "input_schema": with_aliases(shown, self._aliases),
        }
        self._assessment = Assessment("none" if read_only else "idempotent" if idempotent else "once")
        self.secrets: list[str] = []
        self.polling = polling
        self.timeout = timeout
        self.retries = retries

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<Tool {self.name}>"

    def validate(self, arguments: Json) -> Json:
        """The function's keyword arguments. Raises Invalid."""
        if self._aliases:
            if named := next((name for name in self._aliases if name in arguments), None):  # rules would not see it
                raise Invalid([((named,), f"write {self._aliases[named]} instead")])
            real = {alias: name for name, alias in self._aliases.items()}
            arguments = {real.get(key, key): value for key, value in arguments.items()}
        validated: Json = self._shape.validate(arguments)
        return validated

    def by_parameter(self, arguments: Json) -> Json:
        """Validated arguments under the names that the model uses, also where the function takes them as one object."""
        only: Any = next(iter(arguments.values())) if len(arguments) == 1 else None
        if hasattr(only, "model_dump"):
            arguments = arguments | only.model_dump(by_alias=True, warnings=False)
        return arguments | {alias: arguments[name] for name, alias in self._aliases.items() if name in arguments}

    def assess(self, arguments: Json) -> Assessment:
        """What a call with these validated arguments would be. Built-in tools tell their calls apart."""
        return self._assessment

    @property
    def only_reads(self) -> bool:
        """Whatever its arguments."""
        return self._assessment.effect == "none"

    def effect_of(self, input: Json) -> Effect:
        """For a call as the model wrote it. One that is invalid will not run, so it has none."""
        if type(self).assess is Tool.assess:
            return self._assessment.effect
        try:
            return self.assess(self.validate(input)).effect
        except Invalid:
            return "none"

    def within(self, workspace: Workspace) -> Self:
        """For a session with a workspace of its own."""
        return self

    async def start(self) -> None:
        """Called before each run. Raises ConfigError."""

    async def close(self) -> None:
        pass

    async def invoke(self, arguments: Json, context: AnyContext) -> Any:
        function: Callable[..., Any] = self.function
        if self._context_name:
            arguments = arguments | {self._context_name: context}
        return await call_off_loop(function, **arguments)


AnyTool = Tool[..., Any]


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
