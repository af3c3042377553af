//! Makes one image of a compose project: the main service's files, with each other's root in a folder of its own.

mod file;
mod spec;
mod volumes;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use coppice_policy::{Condition, Service, VolumeMount};
use coppice_trace::{Id, Kind, Meta, Node, SERVICES_FOLDER, Store, Writer, directory};
use spec::{EnvFile, Spec, Volume, VolumeOrigin, scalar};
use volumes::Root;

use crate::build::DOCKERFILE;
use crate::tree::Tree;
use crate::{Account, Source, USUAL_PATH, Unpacked};

/// What Harbor has its main container run, after the image's entry point.
const IDLE: [&str; 3] = ["sh", "-c", "sleep infinity"];

/// What a project needs of the daemon.
pub trait ComposeHost {
    fn image(&self, source: &Source) -> Result<Unpacked>;
    fn build(&self, recipe: Recipe) -> Result<Unpacked>;
}

/// A service's `build`.
pub struct Recipe<'a> {
    pub folder: PathBuf,
    pub dockerfile: PathBuf,
    pub target: Option<&'a str>,
    pub arguments: BTreeMap<String, String>,
}

pub struct Compose<'a> {
    /// Paths in them start at the first one's folder, and can't lead out of it.
    pub files: &'a [PathBuf],
    /// The name of the service in which the branch's commands run.
    pub main: &'a str,
    /// Its image, unless the files give it another.
    pub source: Option<&'a Source>,
    /// Whether its image's command gives way to one that only waits.
    pub is_idle: bool,
    /// Volumes that it has besides those that the files give it: each name with its path.
    pub volumes: &'a BTreeMap<String, String>,
    pub variables: &'a BTreeMap<String, String>,
    /// The host's folder that the branch takes in, if any.
    pub project: Option<&'a Path>,
    /// The host's paths that no volume is to have.
    pub hidden: &'a [PathBuf],
    pub has_hosts: bool,
    /// What each service has as `/etc/resolv.conf`.
    pub resolver: &'a str,
}

pub struct Composed {
    pub image: Unpacked,
    /// The files of the main service's own image.
    pub base: Id,
    /// Empty if nothing has to run.
    pub services: Vec<Service>,
    pub mounts: Vec<VolumeMount>,
}

impl From<Unpacked> for Composed {
    fn from(image: Unpacked) -> Self {
        Self { base: image.files, image, services: Vec::new(), mounts: Vec::new() }
    }
}

/// A project while it is read.
struct Project<'a> {
    compose: &'a Compose<'a>,
    folder: PathBuf,
    variables: BTreeMap<String, String>,
    specs: BTreeMap<String, Spec>,
}

impl Project<'_> {
    /// From the project's folder. A stranger's file could otherwise take in any of the user's.
    fn within(&self, path: &Path) -> Result<PathBuf> {
        let whole = self.folder.join(path);
        let whole = whole.canonicalize().or_else(|_| crate::build::origin::cleaned(&whole))?;
        let inside = whole.strip_prefix(&self.folder).ok().filter(|_| !path.starts_with("~"));
        Ok(inside.with_context(|| format!("{} is outside the compose file's folder", path.display()))?.to_owned())
    }

    /// One without a value takes the project's variable, if there is one.
    fn values<'a>(&'a self, given: &'a BTreeMap<String, serde_json::Value>) -> impl Iterator<Item = (String, String)> {
        given
            .iter()
            .filter_map(|(name, value)| Some((name.clone(), scalar(value).or(self.variables.get(name).cloned())?)))
    }

    fn dependencies(&self, spec: &Spec) -> Result<BTreeMap<String, Condition>> {
        let linked =
            spec.links.iter().map(|link| (link.split(':').next().unwrap_or_default(), Condition::default(), true));
        let named = spec.depends_on.iter().map(|(name, it)| (&**name, it.condition, it.required != Some(false)));
        let mut all = BTreeMap::new();
        for (name, condition, is_required) in linked.chain(named) {
            ensure!(self.specs.contains_key(name) || !is_required, "it depends on {name}, which is no service");
            all.extend(self.specs.contains_key(name).then(|| (name.to_owned(), condition)));
        }
        Ok(all)
    }

    /// Each comes after those that it depends on, and the main one as late as it can.
    fn in_order(&self) -> Result<Vec<&String>> {
        let needs = self.specs.iter().map(|(name, spec)| Ok((name, self.dependencies(spec).context(about(name))?)));
        let (mut left, mut order) = (needs.collect::<Result<Vec<_>>>()?, Vec::new());
        left.sort_by_key(|(name, _)| *name == self.compose.main);
        while let Some((first, _)) = left.first() {
            let next = left.iter().position(|(_, needed)| needed.keys().all(|name| order.contains(&name)));
            order.push(left.remove(next.with_context(|| format!("the dependencies of {first} go in a circle"))?).0);
        }
        Ok(order)
    }

    fn image(&self, name: &str, host: &dyn ComposeHost) -> Result<Unpacked> {
        let (spec, given) = (&self.specs[name], self.compose.source.filter(|_| name == self.compose.main));
        // One service may use what another builds.
        let builder = self
            .specs
            .values()
            .find(|other| other.build.is_some() && other.image.is_some() && other.image == spec.image);
        match (spec.build.as_ref().or(builder.and_then(|other| other.build.as_ref())), &spec.image, given) {
            (Some(build), ..) => host.build(Recipe {
                folder: self.folder.join(self.within(&build.context)?).components().collect(),
                dockerfile: self.folder.join(
                    self.within(&build.context.join(build.dockerfile.as_deref().unwrap_or(DOCKERFILE.as_ref())))?,
                ),
                target: build.target.as_deref(),
                arguments: self.values(&build.args).collect(),
            }),
            (_, image, Some(given)) if image.is_none() || given.dockerfile().is_some() => host.image(given),
            (_, Some(image), _) => {
                host.image(&Source::in_dockerfile(image, &self.folder).with_context(|| format!("{image:?}"))?)
            }
            _ => bail!("it has neither an image nor a build"),
        }
    }

    /// Also gives the image the service's settings.
    fn service(&self, store: &Store, name: &str, image: &mut Unpacked) -> Result<Service> {
        let (spec, is_main) = (&self.specs[name], name == self.compose.main);
        let of_image = |field: &str| -> Vec<String> {
            image.config.get(field).and_then(|list| serde_json::from_value(list.clone()).ok()).unwrap_or_default()
        };
        let entrypoint = spec.entrypoint.as_ref().map_or_else(|| Ok(of_image("Entrypoint")), spec::Words::list)?;
        let command = match &spec.command {
            Some(command) => command.list()?,
            None if is_main && self.compose.is_idle => IDLE.map(str::to_owned).into(),
            // The image's arguments were for another program.
            None if spec.entrypoint.is_some() => Vec::new(),
            None => of_image("Cmd"),
        };
        let mut program = [entrypoint, command].concat();
        ensure!(is_main || !program.is_empty(), "it has no command");
        if is_main && program == IDLE {
            program.clear();
        }

        let mut own = BTreeMap::new();
        for file in &spec.env_file {
            let (EnvFile::Path(path) | EnvFile::Long { path, .. }) = file;
            let place = self.folder.join(self.within(path)?);
            if place.exists() || !matches!(file, EnvFile::Long { required: Some(false), .. }) {
                own.extend(file::variables_in(&place, &self.variables).with_context(|| path.display().to_string())?);
            }
        }
        own.extend(self.values(&spec.environment));
        image.env.extend(own.iter().map(|(name, value)| format!("{name}={value}")));
        image.user = spec.user.as_ref().and_then(scalar).unwrap_or(std::mem::take(&mut image.user));
        image.workdir = spec.working_dir.clone().unwrap_or(std::mem::take(&mut image.workdir));

        let Account { uid, gid, groups, home, .. } = Account::find(store, image.files, &image.user)?;
        let usual = [("PATH", USUAL_PATH), ("HOME", &home), ("HOSTNAME", name)];
        let env = usual.into_iter().chain(image.env.iter().filter_map(|line| line.split_once('=')));
        Ok(Service {
            name: name.to_owned(),
            is_main,
            program,
            env: env.map(|(name, value)| (name.to_owned(), value.to_owned())).collect(),
            workdir: Path::new("/").join(&image.workdir).display().to_string(),
            uid,
            gid,
            groups,
            depends_on: self.dependencies(spec)?,
            health: spec.health(image.config.get("Healthcheck")).context("its healthcheck")?,
            restart: spec.restart()?,
        })
    }

    fn volumes(&self, name: &str) -> Result<Vec<Volume>> {
        let spec = &self.specs[name];
        let volume = |origin, target: &str| Volume { origin, target: target.to_owned(), is_read_only: false };
        let given = self.compose.volumes.iter().filter(|_| name == self.compose.main);
        let mut all = Vec::from_iter(given.map(|(name, path)| volume(VolumeOrigin::Named(name.clone()), path)));
        all.extend(spec.tmpfs.iter().map(|it| volume(VolumeOrigin::Empty, it.split(':').next().unwrap_or_default())));
        for each in &spec.volumes {
            let mut volume = each.parse()?;
            if let VolumeOrigin::Path(path) = &mut volume.origin {
                *path = self.within(path)?;
                let whole = PathBuf::from_iter(self.folder.join(&*path).components());
                let is_hidden = self.compose.hidden.iter().any(|hidden| whole.starts_with(hidden));
                if self.compose.project.is_some_and(|project| whole.starts_with(project))
                    && whole.exists()
                    && !is_hidden
                {
                    volume.origin = VolumeOrigin::Project(whole);
                }
            }
            all.retain(|earlier| Path::new(&earlier.target) != Path::new(&volume.target));
            all.push(volume);
        }
        Ok(all)
    }

    /// The lines that a service's `/etc/hosts` gains.
    fn hosts(&self, of: &Service, all: &[Service]) -> Result<String> {
        let (spec, mut text) = (&self.specs[&of.name], String::new());
        for (index, Service { name, .. }) in all.iter().enumerate() {
            let linked = spec.links.iter().filter_map(|link| link.strip_prefix(name)?.strip_prefix(':'));
            let names = [name].into_iter().chain(self.specs[name].aliases()).map(String::as_str).chain(linked);
            text += &format!("{}\t{}\n", Service::address(index), Vec::from_iter(names).join(" "));
        }
        for (name, address) in &spec.extra_hosts {
            let parsed = address.trim_matches(['[', ']']).parse::<std::net::IpAddr>();
            text +=
                &format!("{}\t{name}\n", parsed.with_context(|| format!("a branch can't give it the host {address}"))?);
        }
        Ok(text)
    }

    /// Gives a root the files that a container engine would.
    fn furnish(&self, writer: &mut Writer, service: &Service, files: Id, all: &[Service]) -> Result<Id> {
        let (path, hosts) = directory::follow(writer, files, "/etc/hosts".as_ref())?;
        let hosts = hosts.and_then(|node| node.content()).map(|content| content.read(writer)).transpose()?;
        let hosts = [hosts.unwrap_or_default(), b"\n".into(), self.hosts(service, all)?.into()].concat();
        let mut tree = Tree::of(files);
        tree.put_file(writer, &path, &hosts)?;
        tree.put_file(writer, &path.with_file_name("resolv.conf"), self.compose.resolver.as_bytes())?;
        tree.make_folder(writer, service.workdir.as_ref())?;
        tree.save(writer)
    }
}

fn about(service: &str) -> String {
    format!("the service {service}")
}

impl Compose<'_> {
    fn read(&self) -> Result<Project<'_>> {
        let first = self.files.first().map(|path| path.canonicalize().with_context(|| path.display().to_string()));
        let folder = first.transpose()?.and_then(|path| Some(path.parent()?.to_owned())).unwrap_or_default();
        let mut project = Project { compose: self, folder, variables: self.variables.clone(), specs: BTreeMap::new() };
        if !self.files.is_empty() && project.folder.join(".env").is_file() {
            let path = project.folder.join(project.within(".env".as_ref())?);
            project.variables = file::variables_in(&path, self.variables).context(".env")?;
            project.variables.extend(self.variables.clone());
        }
        project.variables.entry("PWD".to_owned()).or_insert_with(|| project.folder.display().to_string());
        let services = file::read(self.files, &project.variables)?;
        let is_cut_off = services.len() == 1 && !self.has_hosts;
        for (name, mut value) in services {
            if is_cut_off && value["network_mode"] == "none" {
                value["network_mode"].take();
            }
            ensure!(Service::is_name(&name), "{name:?} can't name a service");
            if value["profiles"].as_array().is_none_or(Vec::is_empty) || name == self.main {
                project.specs.insert(name.clone(), Spec::parse(value).context(about(&name))?);
            }
        }
        let specs = &mut project.specs;
        if self.source.is_none() && !specs.contains_key(self.main) {
            let names = Vec::from_iter(specs.keys().map(String::as_str)).join(", ");
            bail!("it has no service {}; name the one for your commands with --service: {names}", self.main);
        }
        specs.entry(self.main.to_owned()).or_default();
        ensure!(specs.len() <= Service::MOST, "it has more than {} services", Service::MOST);
        for (name, spec) in &*specs {
            if let Some((other, _)) = specs.iter().find(|(_, other)| !spec.shares_a_network_with(other)) {
                bail!("the services {name} and {other} share no network, and a branch has only one");
            }
        }
        Ok(project)
    }

    /// The store must be in use throughout.
    pub fn assemble(&self, store: &Store, host: &dyn ComposeHost) -> Result<Composed> {
        let project = self.read()?;
        let (mut services, mut images) = (Vec::new(), Vec::new());
        // Before any image is fetched.
        let order = project.in_order()?;
        let volumes =
            order.iter().map(|name| project.volumes(name).context(about(name))).collect::<Result<Vec<_>>>()?;
        for name in order {
            let image = project.image(name, host);
            let mut image = if self.files.is_empty() { image? } else { image.context(about(name))? };
            services.push(project.service(store, name, &mut image).context(about(name))?);
            images.push(image);
        }
        for Service { name, depends_on, .. } in &services {
            let lacks_check = |other: &&Service| {
                other.health.is_none() && depends_on.get(&other.name) == Some(&Condition::ServiceHealthy)
            };
            if let Some(other) = services.iter().find(lacks_check) {
                bail!("the service {name} waits for {} to be healthy, which has no health check", other.name);
            }
        }
        let main = services.iter().position(|service| service.is_main).context("the main service is missing")?;
        let (base, is_alone) = (images[main].files, services.len() == 1);
        if is_alone && self.files.is_empty() && services[main].program.is_empty() {
            return Ok(images.remove(main).into());
        }

        let (mut writer, mut roots) = (store.writer(), Vec::new());
        for ((service, image), volumes) in services.iter().zip(&images).zip(volumes) {
            let files = project.furnish(&mut writer, service, image.files, &services).context(about(&service.name))?;
            roots.push(Root { service, files, volumes });
        }
        let mounts = volumes::place(&mut writer, (&project.folder, self.hidden), &mut roots)?;
        let (mut tree, folder) = (Tree::of(roots[main].files), Meta { mode: 0o755, ..Meta::default() });
        tree.remove(&writer, Path::new(SERVICES_FOLDER).parent().context("it is in a folder")?)?;
        for Root { service, files, .. } in roots {
            tree.make_folder(&writer, &service.folder())?;
            if !service.is_main {
                let kind = Kind::Directory { entries: files, opaque: false };
                tree.put(&writer, &service.root(), Node { meta: folder.clone(), kind })?;
            }
        }
        let files = tree.save(&mut writer)?;
        writer.commit_lazily(|_| Ok(()))?;
        let bytes = images.iter().map(|image| image.bytes).sum();
        let image = Unpacked { files, bytes, ..images.remove(main) }.with_own_digest();
        Ok(Composed { image, base, services, mounts })
    }
}

/// The tree that a service's programs see of a step's `files`. Without one, that of the branch's own programs.
pub fn view(writer: &mut Writer, files: Id, mounts: &[VolumeMount], service: Option<&Service>) -> Result<Id> {
    let mut seen = files;
    for VolumeMount { source, target, .. } in mounts {
        if let Some(node) = directory::find(writer, files, source.path())? {
            seen = directory::graft(writer, seen, target.path(), node, &|_| Meta::default())?;
        }
    }
    match service.filter(|service| !service.is_main) {
        Some(service) => {
            directory::find(writer, seen, &service.root())?.and_then(|it| it.entries()).context("its root is gone")
        }
        None => {
            let mut tree = Tree::of(seen);
            tree.remove(writer, SERVICES_FOLDER.as_ref())?;
            tree.save(writer)
        }
    }
}
