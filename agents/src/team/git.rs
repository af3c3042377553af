//! A team's main line as git commits, one for each merge.

use std::path::Path;
use std::process::{Command, Stdio};

use coppice_runtime::{Client, Error, api};

use super::state::Verdict;
use super::status::state_of;

pub fn head_of(folder: &Path) -> Option<String> {
    let mut git = Command::new("git");
    git.arg("-C").arg(folder).args(["rev-parse", "--verify", "HEAD"]).stdin(Stdio::null());
    let output = git.output().ok().filter(|output| output.status.success())?;
    Some(String::from_utf8(output.stdout).ok()?.trim_end().to_owned())
}

/// Makes a new branch in the project's repository, on the commit that was checked out when the team began. The working
/// tree stays as it is. Gives the number of commits.
pub fn team_to_git(client: &Client, name: &str, branch: &str) -> Result<usize, Error> {
    let state = state_of(client, name)?;
    let mut request = api::MakeGitBranch::new(state.main().to_string(), branch);
    request.env = api::git_variables();
    (request.dir, request.parent) = (Some(state.project.clone()), state.git_head.clone());
    for (id, pair) in state.merged.iter().zip(state.line.windows(2)) {
        let (proposal, rev) = (&state.proposals[id - 1], pair[1].to_string());
        let evidence = proposal.evidence.as_ref().map(|command| format!("Evidence: {command}\n")).unwrap_or_default();
        let message = format!("{}\n\n{evidence}Coppice-Revision: {rev}\n", proposal.title);
        let mut commit = api::GitCommit::new(pair[0].to_string(), rev, format!("{name}.{}", proposal.author), message);
        // A program that the setup left running may have written others.
        if let Some(Verdict::Merged { files, .. }) = &proposal.verdict {
            commit.paths = files.iter().map(|file| file.as_str().into()).collect();
        }
        request.commits.push(commit);
    }
    if request.commits.is_empty() {
        return Ok(0);
    }
    client.call(&request).map(|_| state.merged.len())
}
