"""A running branch's files, as one of its programs sees them."""

import contextlib
import errno
import os
import secrets
import stat
from collections.abc import Generator, Iterator
from pathlib import Path, PurePosixPath
from typing import Any, Self

from ._errors import CoppiceError
from ._policy import PathLike
from ._streams import Updates
from ._wire import CHUNK_BYTES, Input, Json, Wire, chunks_of, os_text
from .replies import FileChange, FileEntry

_ALL_THE_WAY = 2**32 - 1
_EDITS_IN_A_STEP = 20_000


@contextlib.contextmanager
def _as_os_errors() -> Iterator[None]:
    try:
        yield
    except CoppiceError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.message) from None


def _start_of(path: Path, size: int) -> Iterator[bytes]:
    """A file may grow while it is read."""
    with path.open("rb") as file:
        while size:
            if not (chunk := file.read(min(size, CHUNK_BYTES))):
                raise OSError(f"{path} has shrunk while it was read")
            size -= len(chunk)
            yield chunk


class FileWatch(Updates[FileChange]):
    """It has begun by the time it is made. It ends when it is closed, or its folder is removed."""

    def _item(self, line: Json) -> FileChange | None:
        return FileChange.model_validate(line) if line["type"] == "file_changed" else None


class Files:
    """A relative path starts at the working directory. A failure is an `OSError`, and a refusal a `PermissionError`.

    Each change is a step. None of this waits for a command.
    """

    def __init__(self, wire: Wire, branch: str, actor: Json | None = None) -> None:
        self._wire, self._branch, self._actor = wire, branch, actor or {}

    def of(self, user: str | int | None = None, *, service: str | None = None) -> Self:
        """With the rights of a user of the branch's image, or as a service sees them."""
        return type(self)(self._wire, self._branch, {"user": None if user is None else str(user), "service": service})

    def _request(self, **fields: Any) -> Json:
        return {"branch": self._branch, "actor": self._actor, **fields}

    def _edit(self, edits: list[Json], data: Input = b"") -> list[FileEntry]:
        with _as_os_errors():
            done = self._wire.call("edit-files", self._request(edits=edits), data)
        if refusal := done["refusal"]:
            raise PermissionError(errno.EPERM, f"refused by {refusal['by']}: {refusal['reason']}")
        return [FileEntry.model_validate(entry) for entry in done["entries"]]

    def _chunks(self, path: PathLike) -> Generator[bytes, None, None]:
        request = self._request(path=os_text(path))
        with _as_os_errors(), contextlib.closing(self._wire.lines("read-file", request)) as lines:
            yield from (line["data"] for line in lines if line["type"] == "raw")

    def _list(self, path: PathLike, depth: int) -> list[FileEntry]:
        with _as_os_errors():
            entries = self._wire.call("list-files", self._request(path=os_text(path), depth=depth))
        return [FileEntry.model_validate(entry) for entry in entries]

    def read_bytes(self, path: PathLike, *, limit: int | None = None) -> bytes:
        """With a `limit`, no more than so many from its start."""
        data = bytearray()
        with contextlib.closing(self._chunks(path)) as chunks:
            for chunk in chunks:
                data += chunk
                if limit is not None and len(data) >= limit:
                    break
        return bytes(data[:limit])

    def read_text(self, path: PathLike) -> str:
        return self.read_bytes(path).decode()

    def write(self, path: PathLike, data: Input, *, mode: int | None = None) -> FileEntry:
        """Makes the folders above it. Nothing changes unless all of `data` arrives."""
        return self._edit([{"edit": "write", "path": os_text(path), "mode": mode}], chunks_of(data))[0]

    def stat(self, path: PathLike) -> FileEntry:
        return self._list(path, 0)[0]

    def exists(self, path: PathLike) -> bool:
        try:
            return bool(self._list(path, 0))
        except (FileNotFoundError, NotADirectoryError):
            return False

    def make_folder(self, path: PathLike) -> FileEntry:
        """With those above it. It may be there already."""
        return self._edit([{"edit": "make_folder", "path": os_text(path)}])[0]

    def remove(self, path: PathLike) -> None:
        """With all that is in it. It needn't be there."""
        self._edit([{"edit": "remove", "path": os_text(path)}])

    def move(self, path: PathLike, to: PathLike) -> FileEntry:
        return self._edit([{"edit": "move", "path": os_text(path), "to": os_text(to)}])[0]

    def watch(self, path: PathLike = ".", *, recursive: bool = False) -> FileWatch:
        with _as_os_errors():
            return FileWatch(self._wire, "watch-files", self._request(path=os_text(path), is_recursive=recursive))

    def upload(self, source: PathLike, path: PathLike) -> None:
        """Copies a file or folder of yours to `path`, with modes and links. It takes a step for each 20,000."""
        edits: list[tuple[Json, Path]] = []
        due = [(Path(source).resolve(strict=True), PurePosixPath(path))]
        while due:
            local, place = due.pop()
            found, edit = local.lstat(), dict[str, Any](path=os_text(place))
            if stat.S_ISDIR(found.st_mode):
                edit |= {"edit": "make_folder"}
                due += [(inner, place / inner.name) for inner in sorted(local.iterdir(), reverse=True)]
            elif stat.S_ISLNK(found.st_mode):
                edit |= {"edit": "link", "target": os_text(os.readlink(local))}
            elif stat.S_ISREG(found.st_mode):
                edit |= {"edit": "write", "size": found.st_size, "mode": found.st_mode & 0o777}
            else:
                raise OSError(f"{local} is no file, folder or link")
            edits.append((edit, local))
        for start in range(0, len(edits), _EDITS_IN_A_STEP):
            some = edits[start : start + _EDITS_IN_A_STEP]
            data = (chunk for edit, local in some if "size" in edit for chunk in _start_of(local, edit["size"]))
            self._edit([edit for edit, _ in some], data)

    def download(self, path: PathLike, target: PathLike) -> None:
        """Copies a file or folder to `target`. In a folder, sockets and links that could lead out are left out."""
        top, target = self.stat(path), Path(target)
        if top.kind != "folder":
            return self._save(top, target)
        target.mkdir(parents=True, exist_ok=True)
        for entry in self._list(path, _ALL_THE_WAY):
            inner = PurePosixPath(entry.path).relative_to(top.path)
            local = target / inner
            if local.is_symlink():
                local.unlink()
            if entry.target is not None:
                if _stays_inside(inner, PurePosixPath(entry.target)):
                    local.unlink(missing_ok=True)
                    local.symlink_to(entry.target)
            elif entry.kind == "folder":
                local.mkdir(exist_ok=True)
            elif entry.kind == "file":
                self._save(entry, local)

    def _save(self, entry: FileEntry, local: Path) -> None:
        """A file of that name stays until the new one is whole."""
        local.parent.mkdir(parents=True, exist_ok=True)
        draft, mode = local.with_name(f".coppice-{secrets.token_hex(6)}"), entry.mode & 0o755 | 0o600
        try:
            with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                file.writelines(self._chunks(entry.path))
            draft.replace(local)
        finally:
            draft.unlink(missing_ok=True)

    def list(self, path: PathLike = ".", *, depth: int | None = 1) -> list[FileEntry]:
        """By name, each folder before what is in it. A depth of None goes all the way."""
        if depth is not None and depth < 1:
            raise ValueError("a depth is at least 1")
        return self._list(path, depth or _ALL_THE_WAY)


def _stays_inside(link: PurePosixPath, target: PurePosixPath) -> bool:
    """Whatever the other links on its way."""
    ups = next((count for count, part in enumerate(target.parts) if part != ".."), len(target.parts))
    return not target.is_absolute() and ".." not in target.parts[ups:] and ups < len(link.parts)
