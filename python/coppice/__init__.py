"""Record, fork and supervise agents: files and live processes together.

    main = coppice.new("main")
    main.exec("python3 -m http.server &")
    retry = main.at(1).fork()

`coppice.aio` has the same for asyncio.
"""

from typing import Annotated as May

from . import aio, events, meta, replies
from ._branches import Branch, Rev, Revision
from ._client import Client
from ._elsewhere import Image
from ._errors import Conflict, CoppiceError, Invalid, NotFound, TimedOut
from ._files import Files
from ._handlers import Allow, Answer, Decide, Handler, Refuse, Verdict
from ._policy import Policy
from ._sessions import Session, SessionOptions
from ._spawned import Command, CommandOptions
from ._streams import Watch
from ._tasks.grants import Folder, GitRepo, Grant, Hidden, Hosts, ReadOnly, ReadWrite
from ._tasks.run import Run, TaskError
from ._tasks.task import Task, TaskOptions, task
from .events import CommandIntent, ConnectionIntent, Intent, StepIntent, ToolCallIntent

_default = Client()
new, run, branch, revision, watch = _default.new, _default.run, _default.branch, _default.revision, _default.watch
pull, session = _default.pull, _default.session

__all__ = [
    "Allow",
    "Answer",
    "Branch",
    "Client",
    "Command",
    "CommandIntent",
    "CommandOptions",
    "Conflict",
    "ConnectionIntent",
    "CoppiceError",
    "Decide",
    "Files",
    "Folder",
    "GitRepo",
    "Grant",
    "Handler",
    "Hidden",
    "Hosts",
    "Image",
    "Intent",
    "Invalid",
    "May",
    "NotFound",
    "Policy",
    "ReadOnly",
    "ReadWrite",
    "Refuse",
    "Rev",
    "Revision",
    "Run",
    "Session",
    "SessionOptions",
    "StepIntent",
    "Task",
    "TaskError",
    "TaskOptions",
    "TimedOut",
    "ToolCallIntent",
    "Verdict",
    "Watch",
    "aio",
    "branch",
    "events",
    "meta",
    "new",
    "pull",
    "replies",
    "revision",
    "run",
    "session",
    "task",
    "watch",
]
