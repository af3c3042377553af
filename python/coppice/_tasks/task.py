"""Turns a call of a task into a run."""

import functools
import inspect
import json
import os
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, Literal, ParamSpec, TypedDict, TypeVar, Unpack, overload

from .. import aio
from .._branches import fresh_name
from .._client import Client
from .._elsewhere import ImageLike
from .._errors import Conflict
from .._handlers import Decide
from .._policy import Policy
from .._threads import in_thread
from .._wire import under
from . import worker
from .contract import SYSTEM, Contract
from .grants import Folder, ReadWrite, policy_for
from .run import Run, TaskError
from .run_tools import tools_for_run
from .tool import Tool, field_of

P = ParamSpec("P")
T = TypeVar("T")

MAX_DEPTH = 8
MAX_STEPS = 100
MODEL_RETRIES = 8
_PROTOCOLS = {
    "openai": "openai_chat",
    "responses": "openai_responses",
    "anthropic": "anthropic_messages",
    "gemini": "gemini_generate_content",
}


class TaskOptions(TypedDict, total=False):
    model: str
    """By default `$COPPICE_MODEL`."""
    upstream: str
    """The model server's base URL. By default `$COPPICE_UPSTREAM`, or else the vendor's."""
    api: Literal["openai", "responses", "anthropic", "gemini"]
    """By default the model's name decides, as for the built-in agent. `openai` is Chat Completions."""
    model_retries: int
    """How often a failed model call is tried again."""
    uses: Sequence[Callable[..., object]]
    """Tasks and functions that the model may call. A function runs on the host."""
    image: ImageLike
    """It needs `python3`. A task that starts from a revision, as a sub-task does, has that one's."""
    policy: Policy
    """Limits, gates and reviews, beside what the signature declares."""
    handlers: Sequence[Decide]
    handler_timeout: float
    max_steps: int
    max_tokens: int
    max_time: float
    client: Client | aio.Client


_INHERITED = ("model", "upstream", "api", "model_retries", "max_steps", "max_tokens", "max_time")


@dataclass(frozen=True)
class _Call:
    contract: Contract
    arguments: dict[str, Any]
    options: TaskOptions
    client: Client
    project: Folder
    depth: int

    def tools(self, branch: str) -> dict[str, Tool]:
        tools = [self.contract.finish]
        callables = [(getattr(each, "__name__", repr(each)), each) for each in self.options.get("uses", ())]
        for name, argument in self.arguments.items():
            if self.contract.parameters[name].is_run:
                tools += tools_for_run(name, argument, ReadWrite in self.contract.parameters[name].grants)
            elif callable(argument):
                callables.append((name, argument))
        tools += [
            self.sub_task(name, each, branch) if isinstance(each, Task) else Tool.of(each, name)
            for name, each in callables
        ]
        names = ["bash", *(tool.name for tool in tools)]
        if len(set(names)) < len(names):
            raise TypeError(f"two tools of {self.contract.name} have one name: {', '.join(names)}")
        return {tool.name: tool for tool in tools}

    def sub_task(self, name: str, task: "Task[..., Any]", branch: str) -> Tool:
        """It works in a fork, so it can do no more than its caller. Its changes are merged back."""
        parameters = task._contract.parameters
        folders = [each for each, parameter in parameters.items() if parameter.is_folder]
        runs = [each for each, parameter in parameters.items() if parameter.is_run]
        if len(folders) > 1:
            raise TypeError(f"a model can't give {name} a second folder")
        for each in runs:
            own = self.contract.parameters.get(each)
            if not own or not own.is_run or ReadWrite in parameters[each].grants and ReadWrite not in own.grants:
                raise TypeError(f"{name} takes the run {each}, so its caller must too, with as many rights")

        def perform(**given: Any) -> object:
            if self.depth >= MAX_DEPTH:
                raise RecursionError(f"tasks can call tasks at most {MAX_DEPTH} deep")
            project = Folder(self.project.path, rev=branch)
            inherited: Any = {key: value for key, value in self.options.items() if key in _INHERITED}
            arguments = given | {each: self.arguments[each] for each in runs} | dict.fromkeys(folders, project)
            run = task._start(
                _Call(task._contract, arguments, inherited | task._options, self.client, project, self.depth + 1)
            )
            try:
                value = run._finished().value
                if refusal := self.client.branch(branch).merge(run, project_only=True).refusal:
                    raise Conflict(f"its changes were refused: {refusal.reason}")
                return value
            except TaskError as error:
                raise Conflict(error.message) from None
            finally:
                with under(None):
                    run.discard()

        fields = {
            each: field_of(parameter.declared) for each, parameter in parameters.items() if each not in folders + runs
        }
        return Tool.make(name, task._contract.docstring, fields, perform)

    def policy(self) -> Policy:
        folders = [
            (self.arguments[name], each.grants) for name, each in self.contract.parameters.items() if each.is_folder
        ]
        # Without a folder it has an empty one to write in, or as a sub-task its caller's to read.
        folders = folders or [(self.project, () if self.depth else (ReadWrite,))]
        return policy_for(folders, self.options.get("policy", Policy()), self.client, is_sub_task=self.depth > 0)


def _python() -> str:
    """This interpreter, unless it is in /tmp, which a branch has its own of."""
    own = Path(sys.executable).resolve()
    return "python3" if own.is_relative_to("/tmp") else os.fspath(own)


def _check(options: TaskOptions) -> None:
    policy = options.get("policy", Policy())
    if unknown := options.keys() - TaskOptions.__annotations__.keys():
        raise TypeError(f"a task has no option {', '.join(unknown)}")
    if options.get("api", "openai") not in _PROTOCOLS:
        raise TypeError(f"the api is one of {', '.join(_PROTOCOLS)}, not {options['api']!r}")
    if policy.writable or policy.file:
        raise TypeError(
            "what a task may write is declared in its signature, so its policy takes no `writable` or `file`"
        )


class Task(Generic[P, T]):
    """Calling it returns a `Run`, whose `value` is of the annotated type."""

    def __init__(self, contract: Contract, options: TaskOptions) -> None:
        _check(options)
        self.__name__, self.__doc__ = contract.name, contract.docstring
        self._contract, self._options = contract, options

    def using(self, **options: Unpack[TaskOptions]) -> "Task[P, T]":
        return Task(self._contract, self._options | options)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Run[T]:
        arguments, client = self._contract.bind(args, kwargs), self._options.get("client") or Client()
        call = functools.partial(
            _Call, self._contract, arguments, self._options, client.sync if isinstance(client, aio.Client) else client
        )
        if project := next((value for value in arguments.values() if isinstance(value, Folder)), None):
            return self._start(call(project, 0))._finished()
        with tempfile.TemporaryDirectory(prefix="coppice-task-") as empty:
            return self._start(call(Folder(empty), 0))._finished()

    async def aio(self, *args: P.args, **kwargs: P.kwargs) -> "aio.Run[T]":
        """Cancelling it pauses the run."""
        return aio.Run(await in_thread(self.__call__, *args, **kwargs))

    def _start(self, call: _Call) -> Run[T]:
        contract, options, stem = self._contract, call.options, self.__name__.strip("_") or "task"
        model = options.get("model") or os.environ.get("COPPICE_MODEL")
        if not model:
            raise ValueError(f"{contract.name} has no model: pass model= to @task, or set COPPICE_MODEL")
        run: Run[T] = Run(call.client.branch(fresh_name(stem)), stem, call.project, call.tools)
        shell = replace(Tool.of(worker.bash, "bash"), description="Run a command in bash.")
        tools = [tool.describe() for tool in (shell, *call.tools(run.name).values())]
        job = {
            "model": model,
            "protocol": _PROTOCOLS[options["api"]] if "api" in options else None,
            "retries": options.get("model_retries", MODEL_RETRIES),
            "prompt": {"system": SYSTEM, "tools": tools, "history": [{"user": contract.prompt(call.arguments)}]},
        }
        policy, timeout, rev = call.policy(), options.get("handler_timeout"), call.project.rev
        image = None if rev else options.get("image")
        is_on_image = image or rev and call.client.call("policy", rev=rev).get("image")
        # The start can't be cancelled half-way, and the wait that follows sees to a cancellation. The user's handlers
        # come first, so that they can refuse a call before it is answered.
        with under(None), call.client._upcoming(run.name, options.get("handlers", ()), timeout) as run.handlers:
            run._serve(upcoming=True)
            try:
                call.client.run(
                    ["python3" if is_on_image else _python(), "-IB", "-"],
                    run.name,
                    call.project,
                    image=image,
                    source=rev,
                    upstream=options.get("upstream") or os.environ.get("COPPICE_UPSTREAM"),
                    policy=policy,
                    input=f"{inspect.getsource(worker)}\nmain(json.loads({json.dumps(job)!r}))\n",
                    max_steps=options.get("max_steps", MAX_STEPS),
                    max_tokens=options.get("max_tokens"),
                    max_time=options.get("max_time"),
                )
            except BaseException:
                run._stop_serving()
                raise
        return run


@overload
def task(function: Callable[P, T], /) -> Task[P, T]: ...
@overload
def task(**options: Unpack[TaskOptions]) -> Callable[[Callable[P, T]], Task[P, T]]: ...
def task(
    function: Callable[P, T] | None = None, /, **options: Unpack[TaskOptions]
) -> Task[P, T] | Callable[[Callable[P, T]], Task[P, T]]:
    """Makes a function's signature and docstring a contract. A model with a shell in a branch is its body."""
    # An annotation that is a string may name a class of the function around it.
    local_names: Mapping[str, object] = dict(sys._getframe(1).f_locals)

    def decorate(function: Callable[P, T]) -> Task[P, T]:
        return Task(Contract(function, local_names), options)

    return decorate(function) if function else decorate
