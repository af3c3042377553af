//! A profile as its file has it. `docs/profiles.md` explains each key.

use std::collections::BTreeMap;

use coppice_policy::HostRule;
use serde::Deserialize;

use crate::document::Node;
use crate::places::Source;

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Profile {
    pub title: String,
    /// The names of the programs that get it.
    pub programs: Vec<String>,
    /// The arguments with which it has no prompt to show.
    pub(crate) headless: Vec<String>,
    pub masks: Vec<String>,
    /// The hosts that it tries unasked, and works without.
    pub(crate) quiet_hosts: Vec<HostRule>,
    /// Likewise, but its tools may need them too.
    pub(crate) shared_hosts: Vec<HostRule>,
    /// Each is the first of its paths whose variable is set.
    pub(crate) folders: BTreeMap<String, Vec<String>>,
    /// The user's variables that it gets. A last `*` stands for any rest.
    pub(crate) pass: Vec<String>,
    pub(crate) env: BTreeMap<String, String>,
    pub(crate) arguments: Vec<Arguments>,
    pub(crate) shown: Vec<String>,
    pub(crate) settings: Vec<Settings>,
    /// Whether it picks its provider by the keys that it finds, so that a placeholder for no key would mislead it.
    pub(crate) picks_by_key: bool,
    pub(crate) keys: Vec<Key>,
    pub(crate) servers: Vec<Server>,
    pub(crate) login: Option<LoginFile>,
    pub(crate) transcripts: Transcripts,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Arguments {
    pub add: Vec<String>,
    /// They follow the first of these words, and without one aren't added. By default they follow the program.
    pub after: Vec<String>,
    pub unless: Vec<String>,
    /// Whether an earlier entry's warning rules this one out.
    pub unless_warned: bool,
    /// Whole words, each with the one that takes its place.
    pub replace: BTreeMap<String, String>,
    /// For the user, if the entry applies.
    pub warning: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Condition {
    Login,
    NoLogin,
    Headless,
}

/// Edits of the branch's copy of one file, in the order of these fields.
#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub file: String,
    pub when: Option<Condition>,
    /// The name of an upstream whose placeholder the agent must have for these edits.
    pub offered: Option<String>,
    /// Places on the host that must have no value for these edits.
    pub without: Vec<Source>,
    /// Values that the file must have for these edits.
    pub having: BTreeMap<String, Node>,
    pub keep: Option<Vec<String>>,
    pub remove: Vec<String>,
    /// Rules and the like, which may sound like secrets and must stay as they are.
    pub verbatim: Vec<String>,
    /// Commands, whose programs are to be shown.
    pub commands: Vec<String>,
    /// Values that name files or folders, such as instructions, which are to be shown.
    pub paths: Vec<String>,
    /// A table of providers. `default` and `set` are then for each of those, with `{each}` as its upstream's name.
    pub each: Option<String>,
    /// For the user, if the entry applies.
    pub warning: Option<String>,
    pub default: Option<Node>,
    pub set: Option<Node>,
}

/// A place where the agent finds a key on the host.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Key {
    /// The name of the upstream that it is for.
    pub name: String,
    pub from: Source,
    /// The variable that is to have the placeholder, unless that is `NAME_API_KEY`.
    pub placeholder: Option<String>,
    /// Whether it counts only if its server is named, since the agent's default server isn't that vendor's.
    #[serde(default)]
    pub needs_server: bool,
}

/// A place where the user may have named another server than the vendor's.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Server {
    pub from: Source,
    /// The name of the upstream whose URL this is. Without one it is no URL, and the run needs `--upstream`.
    pub name: Option<String>,
    /// The values that count, if not all do. Here and in `except`, `*` stands for any text.
    pub only: Option<Vec<String>>,
    /// Values that mean the vendor's own.
    #[serde(default)]
    pub except: Vec<String>,
    /// The arguments that outrank this place.
    #[serde(default)]
    pub unless: Vec<String>,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LoginFile {
    pub title: String,
    /// The name of the upstream that it is for.
    pub name: String,
    /// The only server that gets it, apart from one on this machine's loopback.
    pub server: String,
    pub file: String,
    pub token: String,
    pub refresh_token: String,
    /// In milliseconds since the epoch. By default the token is a JWT that says so itself.
    pub expires: Option<String>,
    pub keep: Vec<String>,
    pub set: Option<Node>,
    /// Whether the agent would rather use a key.
    #[serde(default)]
    pub yields_to_key: bool,
    /// A variable in which the user can give the agent a token instead.
    pub variable: Option<String>,
    pub renew: String,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Transcripts {
    pub folder: String,
    /// How the files' names end.
    pub ending: String,
    /// The arguments with which it reads the host's, which are then shown.
    pub resumed_by: Vec<String>,
    /// Texts that only hold in a branch, each with what the host's copy has in its place.
    pub replace: Vec<(String, String)>,
}
