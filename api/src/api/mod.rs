//! The daemon's interface. Each operation is `POST /v1/ROUTE` with the request as JSON, and is answered by
//! lines of JSON: any number of [`Update`]s, then the result or an error.

/// Declares a request: the fields that must be given, then after `..` those that have a default.
/// It can gain fields of the second kind without breaking its callers.
macro_rules! request {
    ($(#[$about:meta])* $name:ident {
        $($(#[$needed_about:meta])* $needed:ident: $needed_type:ty,)*
        $(.. $($(#[$optional_about:meta])* $optional:ident: $optional_type:ty,)*)?
    }) => {
        $(#[$about])*
        #[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
        #[serde(deny_unknown_fields)]
        #[cfg_attr(not(feature = "daemon"), non_exhaustive)]
        pub struct $name {
            $($(#[$needed_about])* pub $needed: $needed_type,)*
            $($($(#[$optional_about])* #[serde(default)] pub $optional: $optional_type,)*)?
        }

        impl $name {
            pub fn new($($needed: impl Into<$needed_type>),*) -> Self {
                Self { $($needed: $needed.into(),)* $($($optional: Default::default(),)*)? }
            }
        }
    };
}

mod changes;
mod remote;
mod replies;
mod requests;
mod schema;
mod spawned;
mod start;

pub use changes::*;
pub use remote::*;
pub use replies::*;
pub use requests::*;
pub use schema::{ApiSchema, api_schema, api_schema_with, events_schema};
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
pub use spawned::*;
pub use start::*;

use crate::Error;

/// A request that [`Client::call`](crate::Client::call) can make. Only coppice's own crates implement it.
pub trait Operation: Serialize + DeserializeOwned + Send + 'static {
    const ROUTE: &'static str;
    type Reply: Serialize + DeserializeOwned + Send;

    /// What the client can tell is wrong before it starts a daemon.
    #[doc(hidden)]
    fn check(&self, _home: &crate::Home) -> Result<(), Error> {
        Ok(())
    }
}

macro_rules! operations {
    ($($route:literal $request:ty => $reply:ty $(, $check:expr)?;)*) => {
        $(impl Operation for $request {
            const ROUTE: &'static str = $route;
            type Reply = $reply;
            $(fn check(&self, home: &crate::Home) -> Result<(), Error> {
                $check(self, home)
            })?
        })*

        fn add_routes(schema: &mut ApiSchema) {
            $(schema.add::<$request>();)*
        }
    };
}

fn check_create(create: &Create, home: &crate::Home) -> Result<(), Error> {
    create
        .dir
        .path()
        .canonicalize()
        .ok()
        .filter(|_| !create.is_empty)
        .map_or(Ok(()), |project| home.check_apart_from(&project))
}

fn check_run(run: &Run, home: &crate::Home) -> Result<(), Error> {
    if run.from.is_some() { Ok(()) } else { check_create(&run.branch, home) }
}

operations! {
    "create" Create => Step, check_create;
    "run" Run => Ended, check_run;
    "exec" Exec => Executed;
    "spawn" Spawn => Joined;
    "join" Join => Joined;
    "send" SendTo => ();
    "spawned" ListSpawned => Vec<crate::spawned::Spawned>;
    "read-file" ReadFile => ();
    "list-files" ListFiles => Vec<FileEntry>;
    "edit-files" EditFiles => EditedFiles;
    "watch-files" WatchFiles => ();
    "record" Record => Step;
    "append" Append => ();
    "shell" Shell => Executed;
    "attach" Attach => Ended;
    "detach" Detach => ();
    "wait" Wait => Ended;
    "say" Say => Branch;
    "replay" Replay => Replayed;
    "body" Body => ();
    "transcript" Transcript => Vec<crate::model::ModelCall>;
    "note" Note => ();
    "resize" Resize => ();
    "pause" Pause => Branch;
    "resume" Resume => Branch;
    "forward-port" ForwardPort => Port;
    "connect" Connect => ();
    "close-port" ClosePort => Vec<Port>;
    "ports" ListPorts => Vec<Port>;
    "gc" Collect => Collected;
    "thin" Thin => Thinned;
    "expire" Expire => ();
    "await-gc" AwaitGc => ();
    "config" Configure => Vec<Setting>;
    "fork" Fork => Vec<Branch>;
    "rollback" Rollback => RolledBack;
    "undo" Undo => Undone;
    "redo" Redo => RolledBack;
    "inspect" Inspect => Inspected;
    "allow" Allow => crate::Grants;
    "profiles" ListProfiles => Vec<Profile>;
    "bring-transcripts" BringTranscripts => Vec<crate::OsText>;
    "discard" Discard => Branch;
    "branches" ListBranches => Vec<Branch>;
    "processes" ListProcesses => Vec<Process>;
    "log" Log => Vec<Step>;
    "graph" Graph => Vec<Step>;
    "show" Show => Shown;
    "diff" Diff => Vec<Change>;
    "cat" Cat => ();
    "pack" Pack => ();
    "apply" Apply => Vec<Change>;
    "git-branch" MakeGitBranch => GitBranch;
    "merge" Merge => Merged;
    "sync" SyncFolder => Merged;
    "checkout" Checkout => Vec<Change>;
    "watch" Watch => Watched;
    "handle" Handle => ();
    "decide" Decide => ();
    "release" Release => Vec<String>;
    "policy" ShowPolicy => ShownPolicy;
    "add-image" AddImage => StoredImage;
    "build-image" BuildImage => StoredImage;
    "commit-image" CommitImage => StoredImage;
    "remove-image" RemoveImage => StoredImage;
    "images" ListImages => Vec<StoredImage>;
    "push" Push => Transferred;
    "pull" Pull => Transferred;
    "remote" ListRemote => Vec<RemoteRevision>;
    "verify" Verify => Verified;
    "status" Status => Daemon;
    "stop" Stop => Daemon;
}

/// The header in which a client sends its [`crate::Keys`], as JSON in base64.
#[doc(hidden)]
pub const KEYS_HEADER: &str = "coppice-keys";

/// The header in which it sends its environment, likewise. The daemon uses what an agent's profile names, and keeps no more.
#[doc(hidden)]
pub const VARIABLES_HEADER: &str = "coppice-variables";

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
#[doc(hidden)]
pub enum Line<T> {
    Done {
        result: T,
    },
    Error(Error),
    /// The command's input is the body of `PUT /v1/input/TOKEN`.
    Input {
        token: u64,
    },
    /// So many bytes of output follow this line as they are, and then the next line.
    Raw {
        size: usize,
    },
    #[serde(untagged)]
    Update(Update),
}

/// What an operation tells while it is at work.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Update {
    Progress {
        task: String,
        done: u64,
        total: Option<u64>,
    },
    Stdout {
        #[serde(with = "base64_text")]
        #[schemars(with = "String", extend("contentEncoding" = "base64"))]
        data: Vec<u8>,
    },
    Stderr {
        #[serde(with = "base64_text")]
        #[schemars(with = "String", extend("contentEncoding" = "base64"))]
        data: Vec<u8>,
    },
    Warning {
        message: String,
    },
    /// What was done beside the result, such as moving a git branch.
    Remark {
        message: String,
    },
    /// The name that was made up for a run.
    Named {
        branch: String,
    },
    /// The agent's output follows.
    Attached {
        has_terminal: bool,
    },
    /// A spawned command's output follows.
    Joined {
        id: String,
        pid: i32,
        has_terminal: bool,
        tag: Option<String>,
    },
    /// A file's bytes follow. There are this many, unless it changes meanwhile.
    Opened {
        size: u64,
    },
    FileChanged {
        /// From the folder that is watched.
        path: crate::OsText,
        change: FileChange,
    },
    /// A watch has begun, at this cursor.
    Watching {
        cursor: u64,
    },
    Notice {
        notice: Box<Notice>,
    },
    /// From now on the handler is asked.
    Handling,
    /// The effect waits for a `decide`.
    Question {
        question: u64,
        intent: Box<Intent>,
    },
    /// From a route under `session/`. Its `news` is a `SessionNews`.
    Session {
        news: serde_json::Value,
    },
}

mod base64_text {
    use base64::prelude::{BASE64_STANDARD, Engine};
    use serde::{Deserialize, Deserializer, Serializer, de};

    pub fn serialize<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&BASE64_STANDARD.encode(bytes))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u8>, D::Error> {
        BASE64_STANDARD.decode(String::deserialize(deserializer)?).map_err(de::Error::custom)
    }
}
