//! What processes share with one another without being threads of one process.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::freeze::Member;
use crate::obstacle;
use crate::sys::{self, Resource};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sharing {
    /// It is one of the processes that have one descriptor table. An image has at most one such table.
    pub descriptors: bool,
    /// Its working directory, root and umask are its parent's.
    pub directory: bool,
}

/// The places of the members that have this resource in common, in order. No group has fewer than two.
fn groups(members: &[Member], resource: Resource) -> Result<Vec<Vec<usize>>> {
    let mut groups = Vec::<Vec<usize>>::new();
    for (index, member) in members.iter().enumerate().filter(|(_, member)| !member.tasks.is_empty()) {
        let mut failure = None;
        let place = groups.binary_search_by(|group| {
            sys::compare_resources(resource, members[group[0]].window(), member.window()).unwrap_or_else(|error| {
                failure = Some(error);
                std::cmp::Ordering::Equal
            })
        });
        match failure.map_or(Ok(place), Err)? {
            Ok(place) => groups[place].push(index),
            Err(place) => groups.insert(place, vec![index]),
        }
    }
    groups.retain(|group| group.len() > 1);
    Ok(groups)
}

/// For each member. An error comes with the member that it is about.
pub fn capture(members: &[Member]) -> Result<Vec<Sharing>, (Option<usize>, anyhow::Error)> {
    let groups = |resource| groups(members, resource).map_err(|error| (None, error));
    let mut all = vec![Sharing::default(); members.len()];
    // Processes that share their signal handlers share their memory too.
    if let Some(group) = groups(Resource::Memory)?.first() {
        return Err((Some(group[1]), obstacle::passing("shared its memory with another process")));
    }
    match &groups(Resource::Descriptors)?[..] {
        [] => {}
        [only] => only.iter().for_each(|index| all[*index].descriptors = true),
        [_, second, ..] => {
            return Err((
                Some(second[1]),
                obstacle::passing("was in a second group of processes that share their descriptors"),
            ));
        }
    }
    for group in groups(Resource::Directory)? {
        for index in group[1..].iter().copied() {
            if !group.iter().any(|other| members[*other].host_pid == members[index].host_parent) {
                return Err((Some(index), strange_directory()));
            }
            all[index].directory = true;
        }
    }
    Ok(all)
}

pub fn strange_directory() -> anyhow::Error {
    obstacle::passing("shared its working directory with a process that didn't make it")
}

/// A restore gives each thread its process's descriptors and working directory.
pub fn check_threads(member: &Member) -> Result<()> {
    for task in &member.tasks[1..] {
        for resource in [Resource::Descriptors, Resource::Directory] {
            let is_shared = sys::shared_between(resource, member.window(), task.tracee.0)?;
            ensure!(is_shared, obstacle::lasting("had a thread with its own descriptors or working directory"));
        }
    }
    Ok(())
}

/// Whether a process that has something to undo on semaphores has that to itself, with all of its threads.
pub fn check_undo_list(members: &[Member], index: usize) -> Result<()> {
    let shares = |tid| sys::shared_between(Resource::SemaphoreUndo, members[index].window(), tid);
    for (place, member) in members.iter().enumerate() {
        for task in &member.tasks {
            let reason = "had a list of semaphores to undo that wasn't just its threads'";
            ensure!(shares(task.tracee.0)? == (place == index), obstacle::lasting(reason));
        }
    }
    Ok(())
}
