//! Builds a Dockerfile, with each of its commands as a step of a branch of its own.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use coppice_images::{Build, BuildHost, Built, Ran, Run, Source, Unpacked};
use coppice_machine::{Caller, Wakeup, progress};
use coppice_policy::HostRule;
use coppice_runtime::Error;
use coppice_runtime::api::{self, Create, Discard, Exec, Update};
use coppice_trace::{Commit, Event, Id, KnownImage, Objects};
use parking_lot::Mutex;

use super::images::{Wanted, readable, unpacked};
use super::{branches, create, exec};
use crate::daemon::Daemon;

/// Of a failed command's output, so much is in the error. Its step has all.
const SHOWN_BYTES: usize = 2000;
/// The variables that a branch or its shell sets. A command gets them only as its Dockerfile has them.
const SHELLS_OWN: [&str; 6] = ["IFS", "OLDPWD", "PS1", "PS2", "SHELL", "USER"];
const MAX_NESTED_BUILDS: usize = 8;

/// What a build is asked for with.
#[derive(Default)]
pub(super) struct Options<'a> {
    pub hosts: &'a [HostRule],
    /// The host's paths that the branch is to lack, and so its image too.
    pub hidden: &'a [std::path::PathBuf],
    pub arguments: BTreeMap<String, String>,
    /// The name that the image is kept under, if not its folder's.
    pub name: Option<String>,
    /// The Dockerfile, if not its folder's.
    pub dockerfile: Option<std::path::PathBuf>,
    pub ignores_cache: bool,
    /// How many builds wait for this one as their base.
    pub depth: usize,
}

/// Where the cache of a failed build is kept, beside the last image that was built whole.
pub(super) fn unfinished(name: &str) -> String {
    format!("{name} (unfinished)")
}

/// Keeps the end of a command's output, and passes on only warnings.
struct Listener<'a>(&'a dyn Caller, Mutex<Vec<u8>>);

impl Caller for Listener<'_> {
    fn tell(&self, update: Update) {
        match update {
            Update::Stdout { data } | Update::Stderr { data } => {
                let mut kept = self.1.lock();
                kept.extend(&*data);
                let excess = kept.len().saturating_sub(SHOWN_BYTES);
                kept.drain(..excess);
            }
            Update::Warning { .. } => self.0.tell(update),
            _ => {}
        }
    }

    fn hung_up(&self) -> &Arc<Wakeup> {
        self.0.hung_up()
    }

    fn open_input(&self) -> Result<OwnedFd> {
        bail!("a build's commands have no input")
    }
}

struct Host<'a> {
    daemon: &'a Daemon,
    name: &'a str,
    wanted: &'a Wanted<'a>,
    caller: &'a dyn Caller,
}

/// Lays a tree out as a layer over the latest of those that it came of.
fn lay_out(daemon: &Daemon, files: Id, lineage: &[Id], caller: &dyn Caller) -> Result<()> {
    let below = || Ok(lineage.iter().copied().rfind(|tree| daemon.engine.layers.contains(*tree)));
    daemon.engine.stack_of_image(files, &below, caller).map(drop)
}

impl Host<'_> {
    /// Names the branch for a command. One that an earlier try of it has left is discarded, unless it has been worked in.
    fn name_for_branch(&self, files: Id, arguments: &[String], caller: &dyn Caller) -> Result<String> {
        let named = |more: i128| {
            format!("build-{}", Id::of(format!("{} {files} {arguments:?} {more}", self.name).as_bytes()).short())
        };
        let (store, name) = (&self.daemon.store, named(0));
        let Some(head) = store.refs(|refs| refs.branch(&name))? else { return Ok(name) };
        let tip: Commit = store.load(head.tip)?;
        if tip.step == 1 && tip.events.iter().any(|event| matches!(event, Event::Outcome { status: 1.., .. })) {
            return branches::discard(self.daemon, Discard::new(&name), caller).map(|_| name);
        }
        Ok(named(jiff::Timestamp::now().as_nanosecond()))
    }
}

impl BuildHost for Host<'_> {
    fn image(&self, source: &Source) -> Result<Unpacked> {
        let Wanted { home, build: Options { hosts, hidden, depth, .. }, .. } = *self.wanted;
        let build = Options { hosts, hidden, depth: depth + 1, ..Options::default() };
        unpacked(self.daemon, source, &Wanted { home, afresh: false, build }, self.caller)
    }

    fn run(&self, Run { image, arguments, has_network, lineage }: Run) -> Result<Ran> {
        let (daemon, listener) = (self.daemon, Listener(self.caller, Mutex::default()));
        lay_out(daemon, image.files, lineage, self.caller)?;
        let name = self.name_for_branch(image.files, arguments, &listener)?;
        let mut request = Create { name: name.clone(), image: Some(api::Image::default()), ..Create::default() };
        request.permissions.hosts = has_network.then(|| self.wanted.build.hosts.to_vec());
        let mut start = String::new();
        for name in SHELLS_OWN {
            start += &match image.env.iter().find(|line| line.split('=').next() == Some(name)) {
                Some(line) => format!("export {}; ", shlex::try_quote(line)?),
                None => format!("unset {name}; "),
            };
        }
        let command = format!("{start}exec {}", shlex::try_join(arguments.iter().map(String::as_str))?);

        create::create_for_build(daemon, request, (self.name.to_owned(), image), &listener)?;
        let executed = exec::exec(daemon, Exec::new(&name, command), &listener);
        let is_refusal = |event: &Event| matches!(event, Event::Refused { by, .. } if by == "policy");
        let was_refused = executed.as_ref().is_ok_and(|done| done.step.commit.events.iter().any(is_refusal));
        // Without any host, a connection to an address fails unrecorded.
        let lacked_hosts = has_network && (was_refused || self.wanted.build.hosts.is_empty());
        if let Ok(api::Executed { status: status @ 1.., was_interrupted: false, .. }) = executed
            && !self.caller.hung_up().is_set()
        {
            let output = String::from_utf8_lossy(&listener.1.lock()).trim_end().to_owned();
            let error = Error::failed(format!("it ended with status {status}\n{output}").trim_end().to_owned());
            let hosts = if was_refused && has_network { "; a build reaches only what --allow-host names" } else { "" };
            bail!(error.hint(format!("the branch {name} is as it left things, and {name}@0 as it found them{hosts}")));
        }
        branches::discard(daemon, Discard { force: true, ..Discard::new(&name) }, &listener)?;
        let executed = executed?;
        ensure!(executed.status == 0, "it was interrupted");
        Ok(Ran { files: executed.step.commit.files, lacked_hosts })
    }

    fn warn(&self, message: String) {
        self.caller.warn(message);
    }

    fn begin(&self, line: usize) -> Result<()> {
        ensure!(!self.caller.hung_up().is_set(), "it was interrupted");
        progress(self.caller, "building the image, at line")(line as u64, None);
        Ok(())
    }
}

/// The image of a folder with a Dockerfile. Whatever hasn't changed since an earlier build comes from that.
pub(super) fn build(
    daemon: &Daemon,
    (folder, target): (&Path, Option<&str>),
    name: &str,
    wanted: &Wanted,
    caller: &dyn Caller,
) -> Result<Unpacked> {
    let Options { arguments, ignores_cache, depth, .. } = &wanted.build;
    ensure!(*depth < MAX_NESTED_BUILDS, "Dockerfiles are each other's base more than {MAX_NESTED_BUILDS} deep");
    if daemon.store.folder().starts_with(folder) {
        bail!(Error::conflict("the store is inside its folder"));
    }
    let mut all = daemon.store.refs(|refs| refs.images())?;
    // Of two caches with one id, the later counts.
    all.sort_by_key(|known| known.name.starts_with(name));
    let known = if *ignores_cache { Vec::new() } else { readable(daemon, &all) };
    let host = Host { daemon, name, wanted, caller };
    let Options { hosts, hidden, .. } = wanted.build;
    let built = Build {
        folder,
        dockerfile: wanted.build.dockerfile.as_deref(),
        arguments,
        target,
        hosts,
        hidden,
        known: &known,
    }
    .perform(&daemon.store, &host);
    let Built { mut image, lineage, outcome } = built.map_err(|error| Error::invalid(format!("{error:#}")))?;

    let (mut writer, draft) = (daemon.store.writer(), unfinished(name));
    // An earlier try may have come further.
    if let Some(earlier) = all.iter().find(|known| outcome.is_err() && !ignores_cache && known.name == draft) {
        let mut levels = daemon.store.load::<Unpacked>(earlier.id)?.layers;
        levels.retain(|level| !image.layers.contains(level));
        image.layers.splice(..0, levels);
    }
    let kept_as = if outcome.is_ok() { name.to_owned() } else { draft.clone() };
    let kept = KnownImage { name: kept_as, stamp: Source::stamp_of_names(), id: writer.save(&image)? };
    let is_there =
        |name: &str, id: Option<Id>| all.iter().any(|known| known.name == name && id.is_none_or(|id| id == known.id));
    let is_draft_over = outcome.is_ok() && is_there(&draft, None);
    let is_empty = image.files == coppice_trace::directory::empty() && image.layers.is_empty();
    if !is_empty && !is_there(&kept.name, Some(kept.id)) || is_draft_over {
        let keep = |refs: &coppice_trace::Refs| {
            is_draft_over.then(|| refs.remove_image(&draft)).transpose()?;
            refs.set_image(&kept)
        };
        writer.commit(keep).context("cannot store it")?;
    }
    outcome?;
    lay_out(daemon, image.files, &lineage, caller).map(|()| image)
}
