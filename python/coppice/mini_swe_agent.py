"""An environment for mini-swe-agent, in which each of its commands is a step.

mini --environment-class coppice.mini_swe_agent.CoppiceEnvironment -t "Fix the tests"
"""

import logging
import os
import platform
from typing import Any

from minisweagent.exceptions import Submitted
from minisweagent.utils.serialize import recursive_merge
from pydantic import BaseModel

from ._branches import fresh_name
from ._client import Client
from ._commands import apart
from ._elsewhere import Image
from ._policy import Policy

__all__ = ["CoppiceEnvironment"]

# The agent's prompt tells it to print this line.
_DONE = "COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"


class _Config(BaseModel):
    name: str = ""
    """Of its branch."""
    source: str | None = None
    """A revision to fork, in place of a folder or an image."""
    image: str | None = None
    dir: str | None = None
    """By default the current folder, or on an image none."""
    hosts: list[str] | None = None
    policy: str | None = None
    """A TOML file."""
    cwd: str = ""
    env: dict[str, str] = {}
    forward_env: list[str] = []
    timeout: float = 30
    interpreter: list[str] | None = None
    """By default `bash -c`, or on an image `bash -lc`."""


class CoppiceEnvironment:
    """Its branch stays afterwards, for `coppice diff`, `apply` and `fork`."""

    def __init__(self, **settings: Any) -> None:
        self.config = config = _Config(**settings)
        name, policy = config.name or fresh_name("mini"), Policy(hosts=config.hosts, file=config.policy)
        client = Client()
        if config.source:
            self.branch = client.revision(config.source).fork(name, policy=policy)
        elif config.image:
            image = Image(config.image, workdir=config.cwd if os.path.isabs(config.cwd) else None)
            self.branch = client.new(name, config.dir, image=image, policy=policy)
        else:
            if config.cwd and not config.dir:
                config.cwd = os.path.realpath(config.cwd)
            self.branch = client.new(name, config.dir or config.cwd or ".", policy=policy)
        shown = client.call("policy", rev=name)
        self._folder = os.path.join(shown["image"]["workdir"] if shown["image"] else shown["project"], config.cwd)
        self._interpreter = config.interpreter or ["bash", "-lc" if shown["image"] else "-c"]
        logging.getLogger("minisweagent.environment").info("Working in the coppice branch %s", name)

    def execute(self, action: dict[str, Any], cwd: str = "", *, timeout: float | None = None) -> dict[str, Any]:
        config, seconds = self.config, timeout or self.config.timeout
        env = {name: os.environ[name] for name in config.forward_env if name in os.environ} | config.env
        command, variables = apart(action.get("command", ""), os.path.join(self._folder, cwd), env, self._interpreter)
        if "\0" in command:
            return {"output": "", "returncode": -1, "exception_info": "A command can't contain a NUL byte"}
        done = self.branch.exec(f"{command} 2>&1", input=variables, timeout=seconds)
        result = {"output": done.stdout + done.stderr, "returncode": done.status, "exception_info": ""}
        if done.timed_out:
            return result | {"returncode": -1, "exception_info": f"The command timed out after {seconds:g} seconds"}
        if done.refusal:
            return result | {"exception_info": f"The command was refused: {done.refusal.reason}"}
        first, _, submission = done.stdout.lstrip().partition("\n")
        if done.ok and first.strip() == _DONE:
            extra = {"exit_status": "Submitted", "submission": submission}
            raise Submitted({"role": "exit", "content": submission, "extra": extra})
        return result

    def get_template_vars(self, **more: Any) -> dict[str, Any]:
        return dict(recursive_merge(self.config.model_dump(), platform.uname()._asdict(), more))

    def serialize(self) -> dict[str, Any]:
        kind = f"{type(self).__module__}.{type(self).__name__}"
        config = {"environment": self.config.model_dump(mode="json"), "environment_type": kind}
        return {"info": {"config": config, "coppice": {"branch": self.branch.name}}}

    def fork(self, step: int | None = None) -> "CoppiceEnvironment":
        """With the files and processes after that many commands, or else as they are now."""
        source = self.branch if step is None else self.branch.at(step)
        return type(self)(**self.config.model_dump() | {"name": "", "source": source.rev})
