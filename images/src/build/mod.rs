//! Builds a Dockerfile.
//!
//! An instruction that changes files has a key: a hash of the tree before it and of all else that its result depends on.
//! An image keeps those keys with their trees as its levels, and so every image is a cache for the next build.

pub(crate) mod copy;
mod dockerfile;
mod download;
pub(crate) mod origin;
mod run;
mod settings;
pub(crate) mod words;

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use anyhow::{Context as _, Result, bail, ensure};
use coppice_policy::HostRule;
use coppice_trace::Architecture;
use coppice_trace::{Id, Owner, Store, Writer, directory};
use dockerfile::{Dockerfile, Instruction};
use origin::{Context, Origin};
pub use run::{Ran, Run};
use serde_json::{Map, Value};
use words::Scope;

use crate::tree::Tree;
use crate::{Account, Level, Source, USUAL_PATH, Unpacked, fittings};

pub const DOCKERFILE: &str = "Dockerfile";
const MAX_DOCKERFILE_BYTES: u64 = 16 << 20;
/// A stage that another needs is built by recursion, so a long chain would overflow the stack.
const MAX_STAGES_DEEP: usize = 64;

/// What a build needs of the daemon.
pub trait BuildHost {
    fn image(&self, source: &Source) -> Result<Unpacked>;
    /// Fails unless the command succeeds.
    fn run(&self, run: Run) -> Result<Ran>;
    fn warn(&self, message: String);
    /// Is given the line that is about to be carried out. An error stops the build.
    fn begin(&self, line: usize) -> Result<()>;
}

pub struct Build<'a> {
    pub folder: &'a Path,
    /// The file to build, if not the folder's `Dockerfile`.
    pub dockerfile: Option<&'a Path>,
    /// Values for its `ARG`s.
    pub arguments: &'a BTreeMap<String, String>,
    /// The stage that is wanted, if not the last.
    pub target: Option<&'a str>,
    /// What its commands and downloads may reach.
    pub hosts: &'a [HostRule],
    /// The host's paths that its context lacks.
    pub hidden: &'a [std::path::PathBuf],
    /// The images whose levels are the cache.
    pub known: &'a [Unpacked],
}

pub struct Built {
    /// Even a failed build has one, for its cache and for the settings of its last command.
    pub image: Unpacked,
    /// The earlier trees from which the image's files were made, oldest first.
    pub lineage: Vec<Id>,
    pub outcome: Result<()>,
}

/// A stage, up to some instruction.
#[derive(Clone)]
struct State {
    files: Id,
    lineage: Vec<Id>,
    env: Vec<(String, String)>,
    /// What its instructions see: `env` and the `ARG`s. Of two with one name the later counts, as under BuildKit.
    variables: BTreeMap<String, String>,
    workdir: String,
    user: String,
    config: Map<String, Value>,
    has_own_command: bool,
}

impl State {
    fn on(Unpacked { files, env, workdir, user, config, .. }: Unpacked) -> Self {
        let pairs = env.iter().filter_map(|line| line.split_once('='));
        let mut env = Vec::from_iter(pairs.map(|(name, value)| (name.to_owned(), value.to_owned())));
        if env.iter().all(|(name, _)| name != "PATH") {
            env.push(("PATH".to_owned(), USUAL_PATH.to_owned()));
        }
        Self {
            files,
            lineage: vec![files],
            variables: BTreeMap::new(),
            env,
            workdir,
            user,
            config,
            has_own_command: false,
        }
    }

    fn image(&self, files: Id) -> Unpacked {
        let env = self.env.iter().map(|(name, value)| format!("{name}={value}")).collect();
        Unpacked {
            env,
            workdir: self.workdir.clone(),
            user: self.user.clone(),
            config: self.config.clone(),
            ..Unpacked::of(files)
        }
        .with_own_digest()
    }
}

struct Builder<'a> {
    store: &'a Store,
    host: &'a dyn BuildHost,
    build: &'a Build<'a>,
    file: &'a Dockerfile,
    context: &'a Context,
    /// The variables that `FROM` sees.
    global: Scope,
    /// Whether commands have more than one user, on which their results depend.
    has_users: bool,
    known: HashMap<Id, Id>,
    levels: Vec<Level>,
    stages: HashMap<usize, State>,
    /// The stages that are being built, each for the one before it.
    begun: Vec<usize>,
    /// What a command that failed had started from.
    failed: Option<State>,
}

/// The image that a stage starts from, and the stage's name.
fn base_of(from: &Instruction) -> Option<(&str, Option<&str>)> {
    match words::split(&from.text, '\\')[..] {
        [base] => Some((base, None)),
        [base, word, name] if word.eq_ignore_ascii_case("as") => Some((base, Some(name))),
        _ => None,
    }
}

impl<'a> Builder<'a> {
    fn keep(&mut self, chain: Id, files: Id) {
        self.known.insert(chain, files);
        self.levels.retain(|level| level.chain != chain);
        self.levels.push(Level { chain, files, bytes: 0 });
    }

    fn recall_cache(&mut self, key: Id) -> Option<Id> {
        self.known.get(&key).copied().inspect(|files| self.keep(key, *files))
    }

    /// Moves a stage on to the tree that is known under a key, if there is one.
    fn recall(&mut self, state: &mut State, key: Id) -> bool {
        let found = self.recall_cache(key);
        state.files = found.unwrap_or(state.files);
        state.lineage.extend(found);
        found.is_some()
    }

    /// Changes a stage's tree, unless the result is known.
    fn edit(
        &mut self,
        state: &mut State,
        key: Id,
        mut writer: Writer,
        change: impl FnOnce(&mut Tree, &mut Writer) -> Result<()>,
    ) -> Result<()> {
        if !self.recall(state, key) {
            let mut tree = Tree::of(state.files);
            change(&mut tree, &mut writer)?;
            state.files = tree.save(&mut writer)?;
            writer.commit_lazily(|_| Ok(()))?;
            self.keep(key, state.files);
        }
        Ok(())
    }

    fn stage_named(&self, name: &str) -> Option<usize> {
        let is_it = |stage: &Vec<Instruction>| {
            base_of(&stage[0]).and_then(|(_, its)| its).is_some_and(|its| its.eq_ignore_ascii_case(name))
        };
        self.file.stages.iter().position(is_it)
    }

    fn image(&self, name: &str) -> Result<Unpacked> {
        match name {
            "scratch" => Ok(Unpacked::of(directory::empty())),
            _ => self.host.image(&Source::in_dockerfile(name, self.build.folder).with_context(|| format!("{name:?}"))?),
        }
    }

    /// What `--from` names: a stage, by its name or number, or an image. Without that, the context.
    fn origin(&mut self, from: Option<&str>) -> Result<Origin<'a>> {
        let Some(name) = from else { return Ok(Origin::Context(self.context)) };
        Ok(Origin::Tree(match self.stage_named(name).or(name.parse().ok()) {
            Some(index) => self.stage(index)?.files,
            None => self.image(name)?.files,
        }))
    }

    /// The values that an `ARG` gives.
    fn declared(&self, instruction: &Instruction, scope: &Scope) -> Result<Vec<(String, String)>> {
        let (mut values, mut scope) = (Vec::new(), scope.clone());
        for word in words::split(&instruction.text, scope.escape) {
            let (name, usual) = word.split_once('=').map_or((word, None), |(name, value)| (name, Some(value)));
            ensure!(!name.is_empty(), "a name is missing");
            let given = self.build.arguments.get(name).cloned().map(Ok);
            let value = given.or_else(|| usual.map(|value| scope.expand(value))).transpose()?;
            if let Some(value) = value.or_else(|| self.global.variables.get(name).cloned()) {
                scope.variables.insert(name.to_owned(), value.clone());
                values.push((name.to_owned(), value));
            }
        }
        Ok(values)
    }

    fn start(&mut self, index: usize, from: &Instruction) -> Result<State> {
        let (base, name) = base_of(from).context("it must be FROM IMAGE, or FROM IMAGE AS NAME")?;
        ensure!(name.is_none_or(|name| self.stage_named(name) == Some(index)), "an earlier stage has that name");
        for platform in from.options("platform") {
            let platform = self.global.expand(platform)?;
            ensure!(
                platform.is_empty() || Architecture::HOST.is_platform(&platform),
                "this machine is {}, and not {platform}",
                Architecture::HOST.platform()
            );
        }
        let base = self.global.expand(base)?;
        let mut state = match self.stage_named(&base).filter(|earlier| *earlier < index) {
            Some(earlier) => State { has_own_command: false, ..self.stage(earlier)? },
            None => State::on(self.image(&base)?),
        };
        state.variables.extend(state.env.clone());
        let triggers = state.config.get("OnBuild").and_then(Value::as_array);
        ensure!(triggers.is_none_or(Vec::is_empty), "{base} has ONBUILD instructions, which aren't supported");
        Ok(state)
    }

    fn perform(&mut self, state: &mut State, instruction: &Instruction) -> Result<()> {
        self.host.begin(instruction.line)?;
        let variables = state.variables.clone();
        let (scope, text) = (&Scope { variables, escape: self.file.escape }, &instruction.text);
        match instruction.keyword {
            "ADD" | "COPY" => self.copy(state, instruction, scope)?,
            "ARG" => state.variables.extend(self.declared(instruction, scope)?),
            "ENV" => {
                for (name, value) in scope.pairs(text)? {
                    state.variables.insert(name.clone(), value.clone());
                    match state.env.iter_mut().find(|(known, _)| *known == name) {
                        Some((_, old)) => *old = value,
                        None => state.env.push((name, value)),
                    }
                }
            }
            "RUN" => self.run(state, instruction, scope)?,
            "USER" => state.user = scope.expand(text)?,
            "WORKDIR" => {
                let path = origin::cleaned(Path::new(&state.workdir).join(scope.expand(text)?))?;
                state.workdir = path.to_string_lossy().into_owned();
                let (files, user) = (state.files, state.user.clone());
                let key = Id::of(&serde_json::to_vec(&("WORKDIR", files, &user, &path))?);
                self.edit(state, key, self.store.writer(), |tree, writer| {
                    let Account { uid, gid, .. } = Account::find(writer, files, &user)?;
                    copy::make_folders(tree, writer, &path, Some(Owner { uid, gid }))
                })?;
            }
            _ => state.set(instruction, scope)?,
        }
        Ok(())
    }

    /// Builds a stage, and those that it needs. No other is built.
    fn stage(&mut self, index: usize) -> Result<State> {
        if let Some(state) = self.stages.get(&index) {
            return Ok(state.clone());
        }
        let Some([from, rest @ ..]) = self.file.stages.get(index).map(Vec::as_slice) else {
            bail!("there is no stage {index}")
        };
        ensure!(!self.begun.contains(&index), "the stage of line {} needs itself", from.line);
        ensure!(self.begun.len() < MAX_STAGES_DEEP, "stages need each other more than {MAX_STAGES_DEEP} deep");
        self.begun.push(index);
        let place = |instruction: &Instruction| format!("line {}: {}", instruction.line, instruction.keyword);
        let mut state = self.start(index, from).with_context(|| place(from))?;
        for instruction in rest {
            self.perform(&mut state, instruction).with_context(|| place(instruction))?;
        }
        self.begun.pop();
        self.stages.insert(index, state.clone());
        Ok(state)
    }

    fn finish(&mut self) -> Result<State> {
        let all =
            self.file.preamble.iter().chain(self.file.stages.iter().flatten()).filter(|each| each.keyword == "ARG");
        let declared = Vec::from_iter(all.flat_map(|each| words::split(&each.text, self.file.escape)));
        for name in self.build.arguments.keys() {
            if declared.iter().all(|word| word.split('=').next() != Some(name)) {
                self.host.warn(format!("the Dockerfile has no ARG {name}, so its value isn't used"));
            }
        }
        for instruction in &self.file.preamble {
            let values =
                self.declared(instruction, &self.global).with_context(|| format!("line {}", instruction.line))?;
            self.global.variables.extend(values);
        }
        let named =
            self.build.target.map(|name| self.stage_named(name).with_context(|| format!("it has no stage {name:?}")));
        let mut state = self.stage(named.transpose()?.unwrap_or(self.file.stages.len() - 1))?;
        let folders = fittings::folders_of(&state.workdir, &state.config);
        let key = Id::of(&serde_json::to_vec(&("fittings", state.files, &folders))?);
        self.edit(&mut state, key, self.store.writer(), |tree, writer| fittings::add(tree, writer, &folders))?;
        Ok(state)
    }
}

/// The total size of the files in a tree.
pub fn bytes_in(store: &Store, tree: Id) -> Result<u64> {
    let (mut bytes, mut due) = (0, vec![tree]);
    while let Some(folder) = due.pop() {
        for (_, node) in directory::list(store, folder)? {
            bytes += node.content().map_or(0, |content| content.size);
            due.extend(node.entries());
        }
    }
    Ok(bytes)
}

impl Build<'_> {
    /// The store must be in use throughout. The outer error is for a Dockerfile that can't be read.
    pub fn perform(&self, store: &Store, host: &dyn BuildHost) -> Result<Built> {
        let path = &self.folder.join(self.dockerfile.unwrap_or(DOCKERFILE.as_ref()));
        ensure!(path.metadata()?.len() <= MAX_DOCKERFILE_BYTES, "it is larger than {} MiB", MAX_DOCKERFILE_BYTES >> 20);
        let (file, context) =
            (&dockerfile::parse(&std::fs::read_to_string(path)?)?, &Context::open(self.folder, path, self.hidden)?);
        let (whole, [name, _]) = (Architecture::HOST.platform(), Architecture::HOST.names());
        let platform = [("PLATFORM", &*whole), ("OS", "linux"), ("ARCH", name), ("VARIANT", "")];
        let of_side = |side| platform.map(|(name, value)| (format!("{side}{name}"), value.to_owned()));
        let mut builder = Builder {
            store,
            host,
            build: self,
            file,
            context,
            global: Scope {
                variables: ["BUILD", "TARGET"].into_iter().flat_map(of_side).collect(),
                escape: file.escape,
            },
            has_users: coppice_trace::has_other_users() || coppice_trace::IdRange::current().is_some(),
            known: self.known.iter().flat_map(|image| &image.layers).map(|level| (level.chain, level.files)).collect(),
            levels: Vec::new(),
            stages: HashMap::new(),
            begun: Vec::new(),
            failed: None,
        };
        let (state, outcome) = match builder.finish() {
            Ok(state) => (state, Ok(())),
            Err(error) => (builder.failed.unwrap_or_else(|| State::on(Unpacked::of(directory::empty()))), Err(error)),
        };
        let same = self.known.iter().find(|image| image.files == state.files);
        let bytes = same.map_or_else(|| bytes_in(store, state.files), |image| Ok(image.bytes))?;
        Ok(Built {
            image: Unpacked { bytes, layers: builder.levels, ..state.image(state.files) },
            lineage: state.lineage,
            outcome,
        })
    }
}
