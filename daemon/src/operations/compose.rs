//! Turns a compose project into the image of a new branch.

use anyhow::{Context, Result};
use coppice_images::{Compose, ComposeHost, Composed, Recipe, Source, Unpacked};
use coppice_machine::Caller;
use coppice_runtime::{Error, api};
use coppice_trace::Id;

use super::build::{self, Options};
use super::images::{Wanted, source_of, unpacked};
use crate::daemon::Daemon;

struct Host<'a> {
    daemon: &'a Daemon,
    wanted: &'a Wanted<'a>,
    caller: &'a dyn Caller,
}

impl ComposeHost for Host<'_> {
    fn image(&self, source: &Source) -> Result<Unpacked> {
        unpacked(self.daemon, source, self.wanted, self.caller)
    }

    fn build(&self, Recipe { folder, dockerfile, target, arguments }: Recipe) -> Result<Unpacked> {
        // Services that are built from one folder each keep their own cache.
        let variant = Id::of(format!("{dockerfile:?} {target:?} {arguments:?}").as_bytes()).short();
        let (name, home, hosts) =
            (format!("{} ({variant})", folder.display()), self.wanted.home, self.wanted.build.hosts);
        let build = Options {
            hosts,
            hidden: self.wanted.build.hidden,
            arguments,
            dockerfile: Some(dockerfile.clone()),
            ..Options::default()
        };
        build::build(self.daemon, (&folder, target), &name, &Wanted { home, afresh: false, build }, self.caller)
            .with_context(|| format!("cannot build {}", dockerfile.display()))
    }
}

/// For a new branch with that project, if any. Gives the name of the image too.
pub(super) fn compose(
    daemon: &Daemon,
    (image, asked): (&api::Image, &api::Compose),
    (project, api::Create { env, permissions, .. }): (Option<&std::path::Path>, &api::Create),
    wanted: &Wanted,
    caller: &dyn Caller,
) -> Result<(String, Composed)> {
    let source = (!image.source.is_empty()).then(|| source_of(image)).transpose()?;
    let files = Vec::from_iter(asked.files.iter().map(|file| image.from.path().join(file)));
    let variables = env.iter().map(|(name, value)| (name.clone(), value.to_string())).chain(asked.variables.clone());
    let project = Compose {
        files: &files,
        main: asked.service.as_deref().unwrap_or("main"),
        source: source.as_ref(),
        is_idle: asked.is_idle,
        volumes: &asked.volumes,
        variables: &variables.collect(),
        project,
        has_hosts: !crate::permissions::hosts_in(permissions.clone())?.is_empty(),
        hidden: &[wanted.build.hidden, &[daemon.store.folder().to_owned()]].concat(),
        resolver: &coppice_sandbox::resolv_conf(),
    };
    let name = files.first().map(|file| file.display().to_string()).or(source.as_ref().map(|it| it.name.clone()));
    let name = name.ok_or_else(|| Error::invalid("a branch needs an image or a compose file"))?;
    let composed = project.assemble(&daemon.store, &Host { daemon, wanted, caller });
    let composed = if files.is_empty() { composed? } else { composed.with_context(|| format!("cannot use {name}"))? };
    let below = || Ok(Some(daemon.engine.stack_of_image(composed.base, &|| Ok(None), caller)?.tree()));
    if composed.image.files != composed.base {
        daemon.engine.stack_of_image(composed.image.files, &below, caller)?;
    }
    Ok((name, composed))
}
