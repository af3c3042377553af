"""A sandbox for Inspect. Each sample is a branch, and each command and write a step.

inspect eval task.py --sandbox coppice
"""

import contextlib
import errno
import os
from pathlib import Path
from typing import Any, ClassVar

from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxEnvironment,
    SandboxEnvironmentLimits,
    SandboxUserUnsupportedError,
    sandboxenv,
)
from pydantic import BaseModel, ConfigDict

from . import aio
from ._branches import fresh_name
from ._client import _create
from ._elsewhere import Image
from ._errors import CoppiceError, Invalid, NotFound
from ._policy import Policy

__all__ = ["CoppiceConfig", "CoppiceSandbox"]

_COMPOSE_FILES = ["compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml"]
_HOSTS_PROJECT = "/workspace"


class CoppiceConfig(BaseModel):
    """With neither an image nor a compose file, a sample has this machine's programs and an empty folder."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    image: str | None = None
    compose: str | None = None
    service: str = "default"
    """The compose file's main one."""
    user: str | None = None
    hosts: tuple[str, ...] = ()
    """What a sample may reach. A build has an open network, as under Docker."""
    memory: int | None = None
    """In bytes."""


def _config(given: object) -> CoppiceConfig:
    if given is None or isinstance(given, CoppiceConfig):
        return given or CoppiceConfig()
    if not isinstance(given, str):
        raise TypeError(f"coppice takes a CoppiceConfig, an image or a file, and not a {type(given).__name__}")
    if given.endswith((".yaml", ".yml")):
        return CoppiceConfig(compose=given)
    return CoppiceConfig(image=os.path.abspath(Path(given).parent) if Path(given).name == "Dockerfile" else given)


def _request(name: str, config: CoppiceConfig) -> dict[str, Any]:
    policy = Policy(hosts=config.hosts, memory=config.memory)
    if not (config.image or config.compose):
        return _create(name, _HOSTS_PROJECT, None, policy) | {"is_empty": True}
    files = [config.compose] if config.compose else []
    request = _create(
        name, None, None, policy, Image(config.image or "", user=config.user, compose=files, service=config.service)
    )
    request["image"]["build_hosts"] = ["*"]
    return request


@sandboxenv(name="coppice")
class CoppiceSandbox(SandboxEnvironment):  # type: ignore[misc]
    """`branch` is the sample's. Each service of a compose file is a sandbox of its own name, in that one branch."""

    _live: ClassVar[set[str]] = set()

    def __init__(self, branch: aio.Branch, service: str | None = None) -> None:
        super().__init__()
        self.branch, self._service = branch, service

    @classmethod
    def config_files(cls) -> list[str]:
        return [*_COMPOSE_FILES, "Dockerfile"]

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> CoppiceConfig:
        return CoppiceConfig(**config)

    @classmethod
    async def sample_init(cls, task_name: str, config: object, metadata: dict[str, str]) -> dict[str, Any]:
        client, name = aio.Client(), fresh_name("inspect")
        cls._live.add(name)
        await client.call("create", **_request(name, _config(config)))
        image = (await client.call("policy", rev=name)).get("image") or {}
        others = [service["name"] for service in image.get("services", []) if not service["is_main"]]
        return {"default": cls(client.branch(name)), **{other: cls(client.branch(name), other) for other in others}}

    @classmethod
    async def _discard(cls, name: str) -> None:
        with contextlib.suppress(NotFound):
            await aio.Client().branch(name).discard(force=True)
        cls._live.discard(name)

    @classmethod
    async def sample_cleanup(
        cls, task_name: str, config: object, environments: dict[str, Any], interrupted: bool
    ) -> None:
        for name in {each.as_type(cls).branch.name for each in environments.values()}:
            await cls._discard(name)

    @classmethod
    async def task_cleanup(cls, task_name: str, config: object, cleanup: bool) -> None:
        """Inspect calls this once all of its tasks have ended."""
        for name in sorted(cls._live):
            if cleanup:
                await cls._discard(name)
            else:
                print(f"The branch {name} stays: `coppice log {name}`")
        cls._live.clear()

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:
        for branch in await aio.Client().branches():
            if branch.name.startswith("inspect-") and id in (None, branch.name):
                await cls._discard(branch.name)

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> Any:
        try:
            done = await self.branch.run(
                cmd, input=input, cwd=cwd, env=env, user=user, timeout=timeout, service=self._service
            )
        except CoppiceError as error:
            if error.errno == errno.EACCES:
                raise PermissionError(errno.EACCES, error.message) from None
            if user and isinstance(error, Invalid) and error.errno is None:
                raise SandboxUserUnsupportedError(error.message) from None
            # What a model has asked for may not exist, and that is no failure of the sandbox.
            if error.errno is None and not (user and "has no user" in error.message):
                raise
            return ExecResult(False, 127 if error.errno == errno.ENOENT else 126, "", error.message)
        if done.timed_out:
            raise TimeoutError(f"the command timed out after {timeout} seconds")
        streams = done.stdout_bytes, done.refusal.reason.encode() if done.refusal else done.stderr_bytes
        stdout, stderr = (
            data[-SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE :].decode(errors="replace") for data in streams
        )
        return ExecResult(done.ok, done.status, stdout, stderr)

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        await self.branch.files.of(user, service=self._service).write(file, contents)

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        files, limit = self.branch.files.of(user, service=self._service), SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        data = await files.read_bytes(file, limit=limit + 1)
        if len(data) > limit:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None)
        return data.decode() if text else data
