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
from pathlib import Path
from typing import Any, Self

from harbor.environments.base import BaseEnvironment, ExecResult, transfer_tar_filter
from harbor.environments.capabilities import EnvironmentCapabilities, EnvironmentResourceCapabilities
from harbor.environments.options import EnvironmentOptions
from harbor.models.trial.config import ResourceMode
from harbor.models.trial.paths import EnvironmentPaths

from . import aio
from ._branches import fresh_name
from ._client import _create
from ._commands import apart
from ._elsewhere import Image
from ._policy import Policy
from .events import UserLacking

__all__ = ["CoppiceEnvironment", "UserLackingError"]

# Its first argument is a user, and the rest a command.
_AS_USER = """IFS=: read -r name _ uid gid _ home _ < <(getent passwd "${1%%:*}")
[[ $1 = *:* ]] && gid=${1#*:}
[[ $name ]] && groups=--init-groups || groups=--clear-groups
[[ $name || ${1%%:*} != *[!0-9]* ]] || { echo "the image has no user $1" >&2; exit 126; }
[[ $HOME != /root ]] || export HOME=${home:-/}
USER=$name exec setpriv --reuid "${uid:-${1%%:*}}" --regid "${gid:-0}" $groups "${@:2}"
"""


class UserLackingError(RuntimeError):
    """The trial needed a user that its branch lacks, so less than the full reward says nothing of its agent."""


def _is_full(reward: bytes) -> bool:
    """For what `reward.json` or `reward.txt` holds."""
    with contextlib.suppress(ValueError, TypeError):
        found = json.loads(reward)
        named = found if isinstance(found, dict) else {"reward": found}
        return bool(min([named["reward"]] if "reward" in named else named.values()) >= 1)
    return False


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
        return EnvironmentCapabilities(disable_internet=True, network_allowlist=True, **allowed)

    @classmethod
    def resource_capabilities(cls) -> Any:
        return EnvironmentResourceCapabilities(memory_limit=True, fractional_cpus=True)

    def _validate_definition(self) -> None:
        if (self.environment_dir / "docker-compose.yaml").exists():
            raise ValueError(f"{self.environment_name} needs several containers, and a coppice branch is one")
        if not self.task_env_config.docker_image and not (self.environment_dir / "Dockerfile").exists():
            raise ValueError(f"{self.environment_name} has neither a docker_image nor an environment/Dockerfile")

    def _policy(self) -> Policy:
        megabytes = self._resource_limit_value("memory", auto_mode=ResourceMode.LIMIT)
        hosts = ["*"] if self._network_is_public else self.network_policy.allowed_hosts
        return Policy(hosts=hosts, memory=megabytes and megabytes << 20)

    def _note(self, **facts: object) -> None:
        if self.trial_paths.trial_dir.is_dir() and not self._is_fork:
            (self.trial_paths.trial_dir / "coppice.json").write_text(json.dumps({"branch": self.branch.name, **facts}))

    async def start(self, force_build: bool) -> None:
        client, source = aio.Client(), self.task_env_config.docker_image
        if (force_build or not source) and (self.environment_dir / "Dockerfile").exists():
            source = str(self.environment_dir.absolute())
            # As under Docker, a task's network policy begins only once it is built.
            await client.call("build-image", image={"source": source, "from": "/"}, hosts=["*"])
        elif source.startswith("."):
            source = self.environment_dir.parent / source
        name = fresh_name(re.sub(r"[^\w.-]", "-", self.session_id).lstrip("-.") or "trial")
        # The branch is root's, since Harbor asks for root even where the image names another user.
        own = (await client.call("policy", of_new=_create("", None, None, None, source)))["image"]
        self._usual_user = f"{own['uid']}:{own['gid']}" if own["uid"] else None
        if self.options.source:
            other = (await client.call("policy", rev=self.options.source))["image"]
            if not other or other["files"] != own["files"]:
                raise ValueError(f"{self.options.source} isn't on the image of {self.environment_name}")
            self.branch = await client.revision(self.options.source).fork(name, policy=self._policy())
        else:
            image = Image(source, user=0, workdir=self.task_env_config.workdir)
            self.branch = await client.new(name, None, image=image, policy=self._policy())
        self._workdir: str = (await client.call("policy", rev=name))["image"]["workdir"]
        self._note()
        await self.ensure_dirs(["/logs/agent", "/logs/verifier", "/logs/artifacts", *self._mount_targets()])
        if not self.options.source:
            await self._upload_environment_dir_after_start()

    async def stop(self, delete: bool) -> None:
        if not hasattr(self, "branch"):
            return
        tip = (await self.branch.log(1))[0]
        self._note(rev=tip.id, step=tip.step)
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
        chosen = self._usual_user if chosen is None else str(chosen)
        switch = [] if chosen in (None, "root", "0") else ["bash", "-c", _AS_USER, "bash", chosen]
        folder = posixpath.join(self._workdir, cwd or "")
        line, variables = apart(command, folder, self._merge_env(env) or {}, [*switch, "bash", "-c"])
        # Harbor still runs the tests after its agent's time is up, and they need that agent's servers.
        done = await self.branch.exec(line, input=variables, timeout=timeout_sec or None, spares_children=True)
        if done.timed_out:
            raise RuntimeError(f"Command timed out after {timeout_sec} seconds")
        stderr = done.refusal.reason if done.refusal else done.stderr
        if tell := self._output_callback():
            for text, stream in (done.stdout, "stdout"), (stderr, "stderr"):
                if text:
                    await tell(text, stream)
        # Harbor tells an environment of no verdict, but this is how it runs the tests.
        if f"{EnvironmentPaths.verifier_dir}/{self.trial_paths.test_stdout_path.name}" in command:
            await self._check_users()
        return ExecResult(stdout=done.stdout, stderr=stderr, return_code=done.status)

    async def _check_users(self) -> None:
        """Keeps the branch's lack of users from passing for bad work."""
        events = (event for step in await self.branch.log() for event in step.events)
        attempt = next((event.reason for event in events if isinstance(event, UserLacking)), None)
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
        done = await self.branch.exec(line, input=data, on_output=keep)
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
        data = await self._transfer(f"cat -- {shlex.quote(source_path)}")
        Path(target_path).parent.mkdir(parents=True, exist_ok=True)
        Path(target_path).write_bytes(data)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        # Status 1 says only that a file changed meanwhile.
        data = await self._transfer(f"tar -c -f - -C {shlex.quote(source_dir)} . || (($? == 1))")
        Path(target_dir).mkdir(parents=True, exist_ok=True)
        with tarfile.open(fileobj=io.BytesIO(data)) as archive:
            archive.extractall(target_dir, filter=transfer_tar_filter)
