//! A step as one of its services, or one of its users, has it.

use std::path::PathBuf;

use anyhow::{Result, bail};
use coppice_images::Account;
use coppice_machine::{LoneCommand, MachineHandle, User};
use coppice_policy::{Policy, Service};
use coppice_runtime::Error;
use coppice_runtime::api::Actor;
use coppice_trace::{Id, Store, Writer};

/// With its place among the policy's. None for the main one, which a branch without services has too.
fn service_named<'a>(policy: &'a Policy, name: Option<&str>) -> Result<Option<(usize, &'a Service)>> {
    let Some(name) = name else { return Ok(None) };
    match policy.services().iter().enumerate().find(|(_, service)| service.name == name) {
        Some(found) => Ok(Some(found).filter(|(_, service)| !service.is_main)),
        None if policy.services().is_empty() => {
            bail!(Error::not_found(format!("there is no service {name:?}, nor any other")))
        }
        None => {
            let names = Vec::from_iter(policy.services().iter().map(|service| &*service.name)).join(", ");
            bail!(Error::not_found(format!("there is no service {name:?}, but these: {names}")))
        }
    }
}

/// The part of a step's files that a service sees.
pub fn files_of_service(writer: &mut Writer, policy: &Policy, files: Id, name: Option<&str>) -> Result<Id> {
    let service = service_named(policy, name)?.map(|(_, service)| service);
    match policy.image.as_ref().filter(|image| !image.services.is_empty()) {
        Some(image) => coppice_images::view(writer, files, &image.mounts, service),
        None => Ok(files),
    }
}

/// For a command that names a user or a service. Its user is looked up in the branch's `files`.
pub fn lone_command(
    store: &Store,
    policy: &Policy,
    files: impl FnOnce() -> Result<Id>,
    request: &Actor,
) -> Result<LoneCommand> {
    if policy.image.is_none() {
        bail!(Error::invalid("only a branch on an image has other users, or services"));
    }
    let service = service_named(policy, request.service.as_deref())?;
    let Some(spec) = &request.user else {
        return Ok(LoneCommand { service: service.map(|it| it.0), ..LoneCommand::default() });
    };
    let (files, mut writer) = (files()?, store.writer());
    let files = files_of_service(&mut writer, policy, files, request.service.as_deref())?;
    let Account { name, uid, gid, groups, home } =
        Account::find(&writer, files, spec).map_err(|error| Error::not_found(format!("{error:#}")))?;
    // A home that the image or the branch has set holds for every user.
    let (usual, given) = match service {
        Some((_, service)) => (service.uid, service.env.get("HOME").cloned()),
        None => (policy.user().map_or(0, |user| user.uid), policy.env.get("HOME").map(ToString::to_string)),
    };
    let is_usual =
        given.is_none_or(|given| Account::find(&writer, files, &usual.to_string()).is_ok_and(|it| it.home == given));
    let env = is_usual
        .then_some(("HOME".to_owned(), home))
        .into_iter()
        .chain([("USER".to_owned(), name.unwrap_or_default())]);
    let user = Some(User { uid, gid, groups, env: env.collect() });
    Ok(LoneCommand { service: service.map(|it| it.0), user, has_input: false })
}

/// Where and as whom a client's work in a running branch is done, and the folder that it starts in.
pub fn place_of(store: &Store, machine: &MachineHandle, actor: &Actor) -> Result<(LoneCommand, PathBuf)> {
    let (policy, _in_use) = (&machine.policy, store.in_use());
    let place = match actor {
        Actor { user: None, service: None } => LoneCommand::default(),
        _ => lone_command(store, policy, || machine.recorder.lock().read_files(store), actor)?,
    };
    let service = place.service.and_then(|index| policy.services().get(index));
    Ok((place, service.map_or_else(|| policy.workdir().to_owned(), |service| service.workdir.clone().into())))
}
