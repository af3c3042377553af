"""An environment for Harbor. Each command is a step.

harbor run --path TASKS --agent oracle --env coppice.harbor:CoppiceEnvironment
"""

import contextlib
import copy
import io
import json
import posixpath
import re
import shlex
import tarfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from harbor.environments.base import BaseEnvironment, ExecResult, transfer_tar_filter
from harbor.environments.capabilities import EnvironmentCapabilities, EnvironmentResourceCapabilities
from harbor.environments.options import EnvironmentOptions
from harbor.models.task.config import NetworkMode, NetworkPolicy
from harbor.models.trial.config import ResourceMode
from harbor.models.trial.paths import EnvironmentPaths

from . import aio
from ._branches import fresh_name
from ._client import _create
from ._commands import apart
from ._elsewhere import Image
from ._errors import NotFound
from ._policy import Policy
from .events import UserLacking

__all__ = ["CoppiceEnvironment", "UserLackingError"]

_LOGS = {"VERIFIER_LOGS": "verifier", "AGENT_LOGS": "agent", "ARTIFACTS": "artifacts"}
# Another service may have only `sh`. Its variables may be keys, so they travel as input.
_READ_EXPORTS = """eval "$(while IFS= read -r line; do printf '%s\\n' "$line"; done)\""""


class UserLackingError(RuntimeError):
    """The trial needed a user that its branch lacks, so less than the full reward says nothing of its agent."""


def _is_full(reward: bytes) -> bool:
    """For what `reward.json` or `reward.txt` holds."""
    with contextlib.suppress(ValueError, TypeError):
        found = json.loads(reward)
        named = found if isinstance(found, dict) else {"reward": found}
        return bool(min([named["reward"]] if "reward" in named else named.values()) >= 1)
    return False


def _hosts(network: NetworkPolicy) -> list[str]:
    return ["*"] if network.network_mode == NetworkMode.PUBLIC else list(network.allowed_hosts)


class _Options(EnvironmentOptions):  # type: ignore[misc]
    keep: bool = False
    """Leaves the trial's branch, paused."""
    source: str | None = None
    """A revision of an earlier trial to start from, with its files and processes."""


class CoppiceEnvironment(BaseEnvironment):  # type: ignore[misc]
    """`coppice.json` in the trial's folder names the branch, and once that has ended its last step."""

    options_model = _Options
    options: _Options
    branch: aio.Branch
    _is_fork = False

    @staticmethod
    def type() -> str:
        return "coppice"

    @property
    def capabilities(self) -> Any:
        kinds = "hostnames", "wildcard_hostnames", "ipv4_addresses", "ipv6_addresses"
        allowed = {f"network_allowlist_{kind}": True for kind in kinds}
        return EnvironmentCapabilities(
            disable_internet=True, network_allowlist=True, dynamic_network_policy=True, docker_compose=True, **allowed
        )

    @classmethod
    def resource_capabilities(cls) -> Any:
        return EnvironmentResourceCapabilities(memory_limit=True, fractional_cpus=True)

    @property
    def _compose_files(self) -> list[Path]:
        own = self.environment_dir.absolute() / "docker-compose.yaml"
        return [own] * own.exists() + list(self.extra_docker_compose_paths)

    def _validate_definition(self) -> None:
        if not (
            self.task_env_config.docker_image or self._compose_files or (self.environment_dir / "Dockerfile").exists()
        ):
            raise ValueError(f"{self.environment_name} has neither a docker_image nor an environment/Dockerfile")

    def _policy(self) -> Policy:
        megabytes = self._resource_limit_value("memory", auto_mode=ResourceMode.LIMIT)
        return Policy(hosts=_hosts(self.network_policy), memory=megabytes and megabytes << 20)

    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        await self.branch.allow(*_hosts(network_policy), replace_hosts=True)

    def _note(self, **facts: object) -> None:
        name = "coppice-verifier.json" if "__verifier__" in self.session_id else "coppice.json"
        if self.trial_paths.trial_dir.is_dir() and not self._is_fork:
            (self.trial_paths.trial_dir / name).write_text(json.dumps({"branch": self.branch.name, **facts}))

    def _request(self, name: str, force_build: bool) -> dict[str, Any]:
        """For a branch with the image's own user."""
        config, folder = self.task_env_config, self.environment_dir.absolute()
        source = config.docker_image or ""
        if (force_build or not source) and (folder / "Dockerfile").exists():
            source = str(folder)
        elif source.startswith("."):
            source = str(folder.parent / source)
        variables = {"CONTEXT_DIR": str(folder), "MAIN_IMAGE_NAME": source, "PREBUILT_IMAGE_NAME": source}
        variables |= {"CPUS": str(config.cpus or ""), "MEMORY": f"{config.memory_mb}M" if config.memory_mb else ""}
        for variable, log in _LOGS.items():
            variables |= {f"HOST_{variable}_PATH": f"harbor-{log}", f"ENV_{variable}_PATH": f"/logs/{log}"}
        files = [str(file) for file in self._compose_files]
        volumes = {f"harbor-{log}": f"/logs/{log}" for log in _LOGS.values() if files}
        compose = {"files": files, "is_idle": True, "variables": variables, "volumes": volumes}

        request = _create(name, None, None, self._policy(), Image(source, workdir=config.workdir))
        # As under Docker, a task's network policy begins only once it is built.
        request["image"] |= {"compose": compose, "build_hosts": ["*"]}
        compose["variables"] = self._startup_env() | variables
        return request

    async def start(self, force_build: bool) -> None:
        client = aio.Client()
        name = fresh_name(re.sub(r"[^\w.-]", "-", self.session_id).lstrip("-.") or "trial")
        request = self._request(name, force_build)
        own = (await client.call("policy", of_new=request))["image"]
        self._usual_user: str = own.get("user") or "0"

        # A separate verifier starts afresh.
        source = None if "__verifier__" in self.session_id else self.options.source
        if source:
            other = (await client.call("policy", rev=source))["image"]
            if not other or other["files"] != own["files"]:
                raise ValueError(f"{source} isn't on the image of {self.environment_name}")
            self.branch = await client.revision(source).fork(name, policy=self._policy())
        else:
            # The branch is root's, since Harbor asks for root even where the image names another user.
            request["image"]["user"] = "0"
            # An entry point needs the variables from the start. Otherwise they stay out of the policy.
            if any(service["is_main"] and service["program"] for service in own.get("services", [])):
                request["env"] = self._startup_env()
            await client.call("create", **request)
            self.branch = client.branch(name)
        self._workdir: str = own["workdir"]
        self._note()
        await self.ensure_dirs(["/logs/agent", "/logs/verifier", "/logs/artifacts", *self._mount_targets()])
        if not source:
            await self._upload_environment_dir_after_start()

    async def stop(self, delete: bool) -> None:
        if not hasattr(self, "branch"):
            return
        tip = (await self.branch.log(1))[0]
        self._note(rev=tip.id, step=tip.step, user_lacking=await self._lack_of_user())
        await (self.branch.discard() if delete and not self.options.keep else self.branch.pause())
        del self.branch

    async def fork(self, step: int | None = None) -> Self:
        """Another environment, with the files and processes of that step, or else of the last. Stop it too."""
        other = copy.copy(self)
        other.branch = await (self.branch if step is None else await self.branch.at(step)).fork()
        other._is_fork = True
        return other

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> Any:
        chosen = self._resolve_user(user)
        folder = posixpath.join(self._workdir, cwd or "")
        line, variables = apart(command, folder, self._merge_env(env) or {}, ["bash", "-c"])
        result = await self._run(line, variables, timeout_sec, self._usual_user if chosen is None else chosen, None)
        # Harbor tells an environment of no verdict, but this is how it runs the tests.
        if f"{EnvironmentPaths.verifier_dir}/{self.trial_paths.test_stdout_path.name}" in command:
            await self._check_users()
        return result

    async def service_exec(
        self,
        command: str,
        *,
        service: str | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> Any:
        if self.is_main_service(service):
            return await self.exec(command, cwd, env, timeout_sec, user)
        exports = "".join(f"export {shlex.quote(f'{name}={value}')}\n" for name, value in (env or {}).items())
        line = f"{_READ_EXPORTS} && cd -- {shlex.quote(cwd or '.')} && exec sh -c {shlex.quote(command)}"
        return await self._run(line, exports.encode(), timeout_sec, user, service)

    async def stop_service(self, service: str) -> None:
        if not self.is_main_service(service):
            raise NotImplementedError("in a coppice branch only the main service can be stopped")
        # No signal from there reaches another service.
        await self.branch.exec("kill -KILL -1", user=0)

    async def _run(
        self, line: str, data: bytes | None, timeout_sec: int | None, user: str | int | None, service: str | None
    ) -> Any:
        try:
            # Harbor still runs the tests after its agent's time is up, and they need that agent's servers.
            done = await self.branch.exec(
                line, input=data, timeout=timeout_sec or None, spares_children=True, user=user, service=service
            )
        except NotFound as error:
            return ExecResult(stdout="", stderr=str(error), return_code=126)
        if done.timed_out:
            raise RuntimeError(f"Command timed out after {timeout_sec} seconds")
        stderr = done.refusal.reason if done.refusal else done.stderr
        if tell := self._output_callback():
            for text, stream in (done.stdout, "stdout"), (stderr, "stderr"):
                if text:
                    await tell(text, stream)
        return ExecResult(stdout=done.stdout, stderr=stderr, return_code=done.status)

    async def _lack_of_user(self) -> str | None:
        events = (event for step in await self.branch.log() for event in step.events)
        return next((event.reason for event in events if isinstance(event, UserLacking)), None)

    async def _check_users(self) -> None:
        """Keeps the branch's lack of users from passing for bad work."""
        # A separate verifier learns of the agent's branch through its note.
        noted = self.trial_paths.trial_dir / "coppice.json"
        of_agent = json.loads(noted.read_text()).get("user_lacking") if noted.exists() else None
        attempt = await self._lack_of_user() or of_agent
        if not attempt:
            return
        files = EnvironmentPaths.reward_json_path, EnvironmentPaths.reward_text_path
        is_full = _is_full(await self._transfer(f"cat {files[0]} || cat {files[1]} || true"))
        if not is_full and (await aio.Client().call("status")).get("lack_of_users"):
            raise UserLackingError(f"the branch {attempt}; see `coppice doctor`")
        self.logger.warning(f"the trial keeps its {'full ' if is_full else ''}reward, though the branch {attempt}")

    async def _transfer(self, command: str, data: bytes | None = None) -> bytes:
        output = bytearray()

        def keep(stream: str, more: bytes) -> None:
            if stream == "stdout":
                output.extend(more)

        line = f"(cd -- {shlex.quote(self._workdir)} 2>/dev/null || cd /; {command})"
        done = await self.branch.exec(line, input=data, on_output=keep, user=0)
        if not done.ok:
            raise RuntimeError(f"`{command}` failed with status {done.status}: {done.stderr}")
        return bytes(output)

    async def _upload(self, members: dict[str, Path], folder: str) -> None:
        with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
            for name, path in members.items():
                archive.add(path, name)
        place = shlex.quote(folder)
        await self._transfer(f"mkdir -p -- {place} && tar -x --no-same-owner -f - -C {place}", packed.getvalue())

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        folder, name = posixpath.split(target_path)
        await self._upload({name or Path(source_path).name: Path(source_path).resolve()}, folder or ".")

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        await self._upload({path.name: path for path in Path(source_dir).iterdir()}, target_dir)

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await self.service_download_file(source_path, target_path)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self.service_download_dir(source_dir, target_dir)

    async def _archive(self, path: str, service: str | None, exclude: Sequence[str] = ()) -> tarfile.TarFile:
        """From the store, so that it takes no program of the container's."""
        sidecar = None if self.is_main_service(service) else service
        try:
            data = await self.branch.read_archive(path, service=sidecar, exclude=exclude)
        except NotFound as error:
            raise RuntimeError(f"{path}: No such file or directory") from error
        return tarfile.open(fileobj=io.BytesIO(data))

    async def service_download_file(
        self, source_path: str, target_path: Path | str, *, service: str | None = None
    ) -> None:
        with await self._archive(source_path, service) as archive:
            top = archive.next()
            if not (file := top and archive.extractfile(top)):
                raise RuntimeError(f"{source_path} is no regular file")
            Path(target_path).parent.mkdir(parents=True, exist_ok=True)
            Path(target_path).write_bytes(file.read())
            Path(target_path).chmod(top.mode if top else 0o644)

    async def service_download_dir(
        self, source_dir: str, target_dir: Path | str, *, service: str | None = None
    ) -> None:
        await self._download_dir_with_exclusions_impl(
            source_dir=source_dir, target_dir=target_dir, exclude=[], service=service
        )

    async def _download_dir_with_exclusions_impl(
        self, *, source_dir: str, target_dir: Path | str, exclude: list[str], service: str | None
    ) -> None:
        Path(target_dir).mkdir(parents=True, exist_ok=True)
        with await self._archive(source_dir, service, exclude) as archive:
            top, *inner = archive.getmembers()
            below = [member.replace(name=posixpath.relpath(member.name, top.name), deep=False) for member in inner]
            archive.extractall(target_dir, below, filter=transfer_tar_filter)
