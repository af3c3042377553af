//! Shorthands for calling the daemon, and for the errors of requests.

use std::time::{Duration, Instant};

use coppice_runtime::{Client, Error, api};

/// How often a wait looks whether its client has hung up.
pub const POLL_INTERVAL: Duration = Duration::from_millis(50);

pub fn branch_named(client: &Client, name: &str) -> Result<Option<api::Branch>, Error> {
    let mut list = api::ListBranches::new();
    list.name = Some(name.to_owned());
    Ok(client.call(&list)?.pop())
}

/// Makes a request, and gives its reply with all that it printed.
pub fn output_of<O: api::Operation>(client: &Client, request: &O) -> Result<(O::Reply, Vec<u8>), Error> {
    output_given(client, request, Vec::new())
}

/// The same, for a request that may have input.
pub fn output_given<O: api::Operation>(
    client: &Client,
    request: &O,
    input: Vec<u8>,
) -> Result<(O::Reply, Vec<u8>), Error> {
    let mut output = Vec::new();
    let reply = client.call_with_input(request, std::io::Cursor::new(input), |update| {
        if let api::Update::Stdout { data } | api::Update::Stderr { data } = update {
            output.extend(data);
        }
        Ok(())
    });
    Ok((reply?, output))
}

/// Sleeps for that long, but fails soon after the client hangs up.
pub fn pause(client: &Client, time: Duration) -> anyhow::Result<()> {
    let since = Instant::now();
    while since.elapsed() < time {
        anyhow::ensure!(!client.is_cancelled(), "it was interrupted");
        std::thread::sleep(POLL_INTERVAL.min(time));
    }
    Ok(())
}

pub fn reworded(mut error: Error, reword: impl FnOnce(&str) -> String) -> Error {
    error.message = reword(&error.message);
    error
}

/// Gives a request's number back, or an error if it is outside its range.
pub fn within(what: &str, value: usize, range: std::ops::RangeInclusive<usize>) -> Result<usize, Error> {
    let fault = || Error::invalid(format!("{what} must be from {} to {}, and is {value}", range.start(), range.end()));
    range.contains(&value).then_some(value).ok_or_else(fault)
}

/// Discards a scratch branch without saving it: all that counts of it is in its steps, and a full disk mustn't keep it running.
pub fn scrap(name: impl Into<String>) -> api::Discard {
    let mut request = api::Discard::new(name);
    request.force = true;
    request
}

/// Asks for the policy that a fork of a revision would have.
pub fn policy_at(rev: impl Into<String>) -> api::ShowPolicy {
    let mut request = api::ShowPolicy::new();
    request.rev = Some(rev.into());
    request
}

/// The first attempt among these events to use a user or group that the branch lacks. It completes a sentence about the branch.
pub fn lack_of_user_in(events: &[coppice_runtime::Event]) -> Option<&str> {
    events.iter().find_map(|event| match event {
        coppice_runtime::Event::UserLacking { reason } => Some(reason.as_str()),
        _ => None,
    })
}
