"""Permissions that are declared in a signature: `repo: May[GitRepo, ReadWrite("src"), Hidden(".env")]`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from .._client import Client
from .._errors import Conflict, NotFound
from .._policy import PathLike, Policy


class Folder:
    """The first one among a task's parameters is its project. With `rev`, that is as the revision has it."""

    def __init__(self, path: PathLike = ".", *, rev: str | None = None) -> None:
        self.path, self.rev = Path(path).resolve(), rev

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({os.fspath(self)!r}{f', rev={self.rev!r}' if self.rev else ''})"


class GitRepo(Folder):
    """A folder that the model is told is a git repository."""


@dataclass(frozen=True)
class Grant:
    kind: Literal["read_only", "writable", "hidden", "hosts"]
    subjects: tuple[str, ...] = ()

    def __call__(self, first: PathLike, /, *more: PathLike) -> "Grant":
        """For just these hosts, or these paths of the folder."""
        return replace(self, subjects=tuple(os.fspath(each) for each in (first, *more)))


ReadOnly = Grant("read_only")
ReadWrite = Grant("writable")
Hidden = Grant("hidden")
Hosts = Grant("hosts")


def _is_there(path: Path, project: Path, rev: str | None, client: Client) -> bool:
    """A task is written for many projects, and one that lacks a path has nothing to hide there."""
    if not rev or not path.is_relative_to(project):
        return path.exists()
    try:
        client.call("cat", rev=rev, path=os.fspath(path))
    except (NotFound, Conflict) as error:
        # `cat` of a folder is a conflict.
        return isinstance(error, Conflict)
    return True


def policy_for(
    folders: Sequence[tuple[Folder, Sequence[Grant]]], limits: Policy, client: Client, is_sub_task: bool
) -> Policy:
    """A folder is read-only unless it is granted more, and no host is reached that isn't named."""
    rules: dict[str, list[PathLike]] = {"read_only": [], "writable": [], "hidden": []}
    hosts, project, rev = list(limits.hosts or ()), folders[0][0].path, folders[0][0].rev
    for folder, grants in folders:
        is_inside = folder.path.is_relative_to(project)
        if folder.rev not in (None, rev):
            raise ValueError(f"{folder} can't be shown, since a branch starts from one revision; pass that run itself")
        if not is_inside and any(grant.kind == "writable" for grant in grants):
            raise ValueError(f"{folder} can't be written, since only the first folder's changes can be applied")
        if not is_inside and any(map(folder.path.is_relative_to, ("/tmp", "/run", "/dev/shm"))):
            raise ValueError(f"{folder} can't be shown, since a branch has its own scratch folders")
        for grant in grants if ReadWrite in grants or Hidden in grants else [*grants, ReadOnly]:
            if grant.kind == "hosts":
                hosts += grant.subjects
            else:
                rules[grant.kind] += [folder.path / path for path in grant.subjects or ["."]]
    # It then gets what its caller has, where asking for all would be refused.
    if is_sub_task and rules["writable"] == [project]:
        rules["writable"] = []
    return replace(
        limits,
        read_only=[*limits.read_only, *rules["read_only"]],
        writable=rules["writable"] or None,
        hidden=[*limits.hidden, *(path for path in rules["hidden"] if _is_there(Path(path), project, rev, client))],
        hosts=hosts,
    )
