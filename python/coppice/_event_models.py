"""A class for each type of event. `scripts/generate_events.py` writes this file from the schema."""

from typing import Any, Literal

from pydantic import Field

from ._records import Event, Marked, Record, Text

__all__ = [
    "Action",
    "AgentExited",
    "AgentStarted",
    "AgentStreams",
    "Allowed",
    "Answered",
    "ApiCall",
    "BackgroundOutput",
    "Command",
    "Committed",
    "Connection",
    "ConnectionClosed",
    "Created",
    "Decided",
    "Discarded",
    "Edited",
    "Evaluation",
    "Exited",
    "Feedback",
    "FilesChanged",
    "Forked",
    "Interim",
    "LimitReached",
    "Merged",
    "ModelRequest",
    "ModelResponse",
    "Narrowed",
    "Observation",
    "Opened",
    "Outcome",
    "Paused",
    "ProcessesLost",
    "Prompt",
    "Refused",
    "Rested",
    "Resumed",
    "RolledBack",
    "Saved",
    "Scored",
    "ShellExited",
    "ShellStarted",
    "Spawned",
    "SpawnedStreams",
    "StateUpdate",
    "Steered",
    "ToolCall",
    "ToolResult",
    "Usage",
    "UserLacking",
    "Withheld",
]


class Usage(Record):
    cache_write_tokens: int
    cached_tokens: int
    input_tokens: int
    """The whole prompt, whether or not it came from the cache."""
    output_tokens: int


class Created(Event):
    """The project folder was taken in: at step 0, or again for a sync, in a commit that a branch then merges."""

    type: Literal["created"]
    bytes: int
    files: int
    image: str | None = None
    """The source of the branch's root, unless that is the host's."""
    project: Text


class Forked(Event):
    type: Literal["forked"]
    files_only: bool
    source: str = Field(alias="from")
    reseed: bool


class RolledBack(Event):
    type: Literal["rolled_back"]
    files_only: bool
    source: str = Field(alias="from")
    reseed: bool
    to: str


class Narrowed(Event):
    """The branch has this policy from here on, which allows less than the one before."""

    type: Literal["narrowed"]
    policy: str


class Allowed(Event):
    """The store's owner has allowed the branch more, and it has this policy from here on."""

    type: Literal["allowed"]
    hosts: list[str]
    paths: list[Text]
    policy: str
    replaces_hosts: bool = False
    """Whether those hosts are in place of the ones that it had."""
    variables: list[str]
    """The names of the variables that were added."""


class Merged(Event):
    """The files of the commit's second parent were merged in, or with a `base`, what has changed from that to
    `from`."""

    type: Literal["merged"]
    base: str | None = None
    first_made_on: str | None = None
    """In a replay: the commit on which the merge was first made, whose history chose its base."""
    source: str = Field(alias="from")
    keep: list[Text] = []
    """The paths at which conflicts were settled with the branch's side."""
    left_out: list[Text] = []
    no_git: bool = False
    of_folder: bool = False
    """Whether `from` has the user's edits, from a sync or a checkout. The step then keeps that, and its base."""
    on_conflict: Literal["refuse", "keep", "take", "markers"] | str
    only: list[Text] = []
    """The paths that it was limited to."""
    project_only: bool
    take: list[Text] = []
    """Those at which they were settled with the other."""
    verbatim: bool = False


class ProcessesLost(Event):
    """The branch came back from an incomplete step with its files alone."""

    type: Literal["processes_lost"]
    reason: str


class LimitReached(Event):
    """A limit on the branch ended a process or refused to make one."""

    type: Literal["limit_reached"]
    reason: str


class UserLacking(Event):
    """A program needed a user or group that the branch lacks, so what followed may differ from what a machine does."""

    type: Literal["user_lacking"]
    reason: str


class Saved(Event):
    """Work since the last step was put on disk without taking a step."""

    type: Literal["saved"]


class Interim(Event):
    """The branch had the files of this commit at some moment since the step before. A merge, an `apply` or a fork
    may have taken them, so later merges count it as an ancestor."""

    type: Literal["interim"]
    id: str


class Withheld(Event):
    """Only in a commit that is no step: an `apply` of its parent left these paths out, and its tree has them as they
    were."""

    type: Literal["withheld"]
    paths: list[Text]


class ShellStarted(Event):
    type: Literal["shell_started"]
    pid: int


class ShellExited(Event):
    type: Literal["shell_exited"]
    status: int


class Command(Marked):
    """The intent to run a command."""

    type: Literal["command"]
    command: Text
    interactive: bool = False
    """Whether it ran on a terminal."""
    service: str | None = None
    """The service that it ran in, if any."""
    spares_children: bool = False
    """Whether what it started was to run on if it was ended."""
    timeout_ms: int | None = None
    user: str | None = None
    """The user that it ran as, unless that is the branch's own."""
    undo: dict[str, Any] | None = None


class Outcome(Event):
    """How the command before it ended."""

    type: Literal["outcome"]
    duration_us: int
    status: int
    stderr: dict[str, Any]
    stdin: dict[str, Any]
    stdout: dict[str, Any]
    timed_out: bool


class Spawned(Marked):
    """A command was started beside all others."""

    type: Literal["spawned"]
    after_ms: int = 0
    """How long others had run by then with no start, input or exit. The client may have been waiting for them."""
    command: Text
    """As a gate is shown it."""
    cwd: Text | None = None
    has_input: bool
    id: str
    """The command keeps this id and its pid in every fork."""
    pid: int
    program: list[Text]
    """With its arguments. Empty if a shell ran `command`."""
    service: str | None = None
    tag: str | None = None
    """The client's own word for it."""
    terminal: list[Any] | None = []
    """The rows and columns that it began with, if it has a terminal."""
    timeout_ms: int | None = None
    user: str | None = None
    variables: list[str]
    """The names of its own variables. Their values may be keys, so they are among its streams."""
    undo: dict[str, Any] | None = None


class SpawnedStreams(Event):
    """What has passed through a spawned command's streams since the step before."""

    type: Literal["spawned_streams"]
    id: str
    sent: list[dict[str, Any]]
    stderr: dict[str, Any]
    stdin: dict[str, Any]
    stdout: dict[str, Any]
    variables: dict[str, Any] | None = None
    """In the first: its own variables, as a JSON object."""


class Exited(Event):
    """A spawned command has ended."""

    type: Literal["exited"]
    command: Text
    """The start of its `command`."""
    duration_us: int
    id: str
    status: int
    """As a shell would report it."""
    timed_out: bool


class Edited(Marked):
    """A client has changed files."""

    type: Literal["edited"]
    edits: list[dict[str, Any]]
    files: str | None = None
    """The interim commit that has the result, if no step followed at once."""
    service: str | None = None
    user: str | None = None
    undo: dict[str, Any] | None = None


class BackgroundOutput(Event):
    """What jobs from earlier commands printed since the step before."""

    type: Literal["background_output"]
    output: dict[str, Any]


class FilesChanged(Marked):
    """How many files the step changed."""

    type: Literal["files_changed"]
    added: int
    deleted: int
    modified: int
    undo: dict[str, Any] | None = None


class AgentStarted(Event):
    type: Literal["agent_started"]
    has_login: bool = False
    """Whether it was given the user's login, which its processes then hold."""
    profile: str | None = None
    """The name of the profile that set the agent up."""
    program: list[Text]
    upstream: str | None = None


class Prompt(Event):
    """The user's words, which the step's model request is the first to have."""

    type: Literal["prompt"]
    text: str
    """Its first 16 KiB."""
    typed_after: int | None = None
    """The step at which the agent had last rested when the user began to type. None if it was started with the
    prompt."""


class Rested(Event):
    """The agent has come to rest, and waits for the user's keys."""

    type: Literal["rested"]


class AgentStreams(Event):
    """What the agent was given and printed since the step before. On a terminal, all that it prints is `stdout`."""

    type: Literal["agent_streams"]
    stderr: dict[str, Any]
    stdin: dict[str, Any]
    stdin_ended: bool
    stdout: dict[str, Any]
    typing: list[list[Any]] = []
    """On a terminal, for each piece of the input: the milliseconds since the piece or step before, and its length."""


class AgentExited(Event):
    type: Literal["agent_exited"]
    status: int


class Opened(Event):
    """These of the run's traced files were opened, moved or replaced for the first time, or could not be traced."""

    type: Literal["opened"]
    paths: list[Text]


class ModelRequest(Event):
    type: Literal["model_request"]
    body: dict[str, Any]
    """As the agent sent it."""
    call: int
    """Counts the agent's requests from 1."""
    messages: int
    model: str | None = None
    path: str | None = None
    """Where the agent sent it, unless that is the protocol's one usual path. Gemini's names the model."""
    prefix_break: dict[str, Any] | None = None
    protocol: Literal["openai_chat", "openai_responses", "anthropic_messages", "gemini_generate_content"] | str
    retry_of: int | None = None
    """The earlier call that had the same conversation."""


class ModelResponse(Marked):
    """An HTTP response, as far as it came."""

    type: Literal["model_response"]
    body: dict[str, Any]
    call: int
    duration_us: int
    """Of a recalled answer, the time that the original took."""
    error: str | None = None
    """What the server said is wrong, in its own words. A response with status 200 may have an error too."""
    first_byte_us: int | None = None
    headers: list[list[Any]]
    said: list[str]
    """The messages that were first added to this request."""
    sent: dict[str, Any] | None = None
    """The request as it went upstream, if that isn't as the agent sent it."""
    sent_to: str | None = None
    """The request's path, if that was changed to name another model."""
    source: Literal["upstream", "replayed", "supplied"] | str
    status: int | None = None
    stop_reason: Literal["finished", "cut_off", "refused", "overflow", "failed"] | str | None = None
    """None if the server didn't say."""
    text: str
    """What the model wrote, apart from its tool calls."""
    usage: Usage | None = None
    """By the server's own count."""
    withheld: bool = False
    """A supervisor refused or answered one of its tool calls, so the agent never saw it."""
    ending: Literal["complete", "failed", "abandoned"] | str
    cause: str | None = None
    undo: dict[str, Any] | None = None


class ToolCall(Marked):
    """A tool call that the model's response before it asks for."""

    type: Literal["tool_call"]
    arguments: str
    """JSON, or for a free-form tool any text."""
    id: str = ""
    """One is made up for a supplied answer that has none."""
    name: str
    undo: dict[str, Any] | None = None


class ToolResult(Event):
    """A tool's result that is new in the request after it."""

    type: Literal["tool_result"]
    id: str
    is_error: bool
    output: dict[str, Any]


class ApiCall(Marked):
    """A request to the model's server that is no step, such as for a list of models."""

    type: Literal["api_call"]
    body: dict[str, Any]
    digest: str
    """A hash of its query and body."""
    error: str | None = None
    """What the server said is wrong, in its own words. A response with status 200 may have an error too."""
    headers: list[list[Any]]
    method: str
    path: str
    status: int | None = None
    usage: Usage | None = None
    """Of a model's response that was made in the background, when this call was the first to fetch it."""
    ending: Literal["complete", "failed", "abandoned"] | str
    cause: str | None = None
    undo: dict[str, Any] | None = None


class Steered(Event):
    """A change to how a run goes on."""

    type: Literal["steered"]
    order: (
        Literal["say", "model", "answer", "upstream", "budget", "settings", "headers", "files_only_steps", "recall"]
        | str
    )
    text: str | None = None
    name: str | None = None
    tool_calls: list[dict[str, Any]] = []
    url: str | None = None
    steps: int | None = None
    """Model calls."""
    time_ms: int | None = None
    tokens: int | None = None
    fields: dict[str, Any] | None = None
    protocol: (
        Literal["openai_chat", "openai_responses", "anthropic_messages", "gemini_generate_content"] | str | None
    ) = None
    """Only in requests of this protocol."""
    headers: dict[str, Any] | None = None
    after_step: int | None = None
    """Only the answers that later steps hold."""
    masks: list[str] = []
    """As in a replay."""
    rev: str | None = None


class Paused(Event):
    """The run paused itself, such as at the end of its budget."""

    type: Literal["paused"]
    reason: str


class Resumed(Event):
    type: Literal["resumed"]


class Connection(Marked):
    """A connection that was made to an allowed host."""

    type: Literal["connection"]
    address: str
    """The server's, or that of the host's own proxy."""
    host: str
    port: int
    request: str | None = None
    """The method and target of plain HTTP, such as `GET /simple/`. A tunnel has none."""
    undo: dict[str, Any] | None = None


class ConnectionClosed(Event):
    """A connection has ended, with the bytes that went each way."""

    type: Literal["connection_closed"]
    host: str
    port: int
    received: int
    sent: int


class Refused(Event):
    """The effect didn't happen, or if it is a step was undone."""

    type: Literal["refused"]
    by: str
    effect: dict[str, Any]
    reason: str


class Answered(Event):
    """The effect didn't happen, or if it is a step was amended."""

    type: Literal["answered"]
    answer: dict[str, Any]
    by: str
    effect: dict[str, Any]


class Observation(Event):
    """One thing that the model is told."""

    type: Literal["observation"]
    sender: Literal["user", "cell", "agent", "prompt", "notice"] | str = Field(alias="from")
    id: str | None = None
    """That of the tool call, or of a message that waited in the inbox."""
    is_error: bool = False
    text: str
    """Exactly as it is sent."""


class Action(Event):
    """One reply of the model."""

    type: Literal["action"]
    duration_us: int
    is_cut_off: bool = False
    """It reached the limit of its length, and the next reply goes on with it."""
    model: str
    native: Any | None = None
    """The message or the list of items as the server wrote it, where that holds more, such as thoughts that must go
    back unchanged."""
    protocol: Literal["openai_chat", "openai_responses", "anthropic_messages", "gemini_generate_content"] | str
    sample: dict[str, Any] | None = None
    """Only in a session that is sampled for training."""
    text: str
    tool_calls: list[dict[str, Any]]
    usage: Usage | None = None


class StateUpdate(Event):
    """A change to what a session is. What the model is told of it is an observation."""

    type: Literal["state_update"]
    depth: int | None = None
    system: str | None = None
    update: Literal["started", "compacted", "harness", "refined", "spawned", "goal", "failed"] | str
    tokens_before: int | None = None
    usage: Usage | None = None
    entries: dict[str, Any] | None = None
    reason: str | None = None
    refinement: int | None = None
    name: str | None = None
    session: str | None = None
    budget_tokens: int | None = None
    state: Literal["active", "complete", "dropped", "claimed"] | str | None = None
    text: str | None = None


class Evaluation(Event):
    """What the autonomous gate said of a step's files."""

    type: Literal["evaluation"]
    command: str
    of: str
    """The step that it ran on. That is an earlier one if no file has changed since."""
    output: str
    passed: bool


class Feedback(Event):
    """A note: what a person thinks of the step."""

    type: Literal["feedback"]
    score: float | None = None
    text: str


class Decided(Event):
    """A note: what a meta-agent decided about a branch."""

    type: Literal["decided"]
    about: str
    by: str
    action: Literal["nothing", "say", "hand_off", "discard", "blame"] | str
    reason: str | None = None
    text: str | None = None
    source: str | None = Field(default=None, alias="from")
    step: int | None = None
    check: str | None = None


class Scored(Event):
    """A note: what a check gave for the step."""

    type: Literal["scored"]
    by: str
    check: str
    output: str | None = None
    """The end of what the check printed."""
    parts: dict[str, Any] | None = None
    """The named numbers that the check printed beside the reward."""
    restored: list[str] = []
    """The protected paths that the work had changed, and that the check got as they were at the start."""
    reward: float
    status: int | None = None
    """The check's exit status."""
    task: str | None = None
    """The task whose check it is, in a job that has tasks."""


class Committed(Event):
    """Only in a watch: the events before it are now a step."""

    type: Literal["committed"]
    complete: bool
    id: str
    step: int


class Discarded(Event):
    """Only in a watch."""

    type: Literal["discarded"]
