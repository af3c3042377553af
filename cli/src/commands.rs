//! Turns each command into a request, and its reply into output.

use std::io::{self, Write};

use anyhow::{Context, Result};
use coppice_agents::host_sessions;
use coppice_runtime::api::Update;
use coppice_runtime::{Client, Error, Event, Home, OsText, api};

use crate::arguments::{Command, DaemonCommand, ImagesCommand, Subject};
use crate::everyday::{self, status_of, take_leave};
use crate::implied::{self, Fit};
use crate::options::Upstream;
use crate::output::{failure_if, print};
use crate::session::if_known;
use crate::updates::{Updates, call, output_of};
use crate::{render, session, terminal};

/// Returns the exit status.
pub fn run(command: Command) -> Result<u8> {
    let executable = std::env::current_exe()?;
    let client = Client::new(Home::from_env()?, &executable);
    let branch_or_sole = |given, fit| implied::branch(&client, given, fit);
    let rev_or_sole = |given| implied::rev(&client, given, Fit::InUse);
    let if_given = |given: Option<String>| given.map(|rev| implied::completed(&client, rev)).transpose();
    match command {
        Command::New { name, options, format } => {
            print(format, &[call(&client, &options.create(name)?)?], |out, steps| render::created(out, &steps[0]))
        }
        Command::Exec(exec) => exec.run(&client),
        Command::Shell { branch } => terminal::shell(&client, branch_or_sole(branch, Fit::Any)?).map(status_of),
        Command::Meta(command) => crate::meta::run(client, *command),
        Command::Session(command) => session::run(&client, command),
        Command::Run(run) => run.run(&client),
        Command::Attach { branch, quiet } => {
            let branch = branch_or_sole(branch, Fit::WithAgent)?;
            if_known(session::attach(&client, &branch))?
                .map_or_else(|| take_leave(&client, terminal::attach(&client, branch)?, quiet), Ok)
        }
        Command::Status { branch, format } => {
            let request = api::Inspect::new(branch_or_sole(branch, Fit::InUse)?);
            print(format, &[call(&client, &request)?], |out, all| render::summary(out, &all[0]))
        }
        Command::Undo(undo) => undo.run(&client),
        Command::Redo { branch, format } => {
            let request = api::Redo::new(branch_or_sole(branch, Fit::InUse)?);
            print(format, &[call(&client, &request)?], |out, done| render::rolled_back(out, &done[0]))
        }
        Command::Allow(allow) => allow.run(&client),
        Command::Profiles { name, format } => everyday::profiles(&client, name, format),
        Command::Transcript { rev, force, format } => everyday::transcript(&client, rev, force, format),
        Command::Wait { branch } => {
            let branch = branch_or_sole(branch, Fit::WithAgent)?;
            if let Some(status) = if_known(session::wait(&client, &branch))? {
                return Ok(status);
            }
            let status = call(&client, &api::Wait::new(&branch))?.status.unwrap_or_default();
            if status != 0 {
                eprintln!("The agent exited with status {status}; `coppice show {branch}` has its last output");
            }
            Ok(status as u8)
        }
        Command::Say { branch, text } => {
            let (branch, text) = implied::pair(&client, (branch, text), "a message", Fit::WithAgent)?;
            session::say(&client, branch, text).map(|()| 0)
        }
        Command::Replay { rev, name, mask, keep_going, live, format } => {
            let (rev, name) = implied::pair(&client, (rev, name), "a name for the replay", Fit::Any)?;
            let mut request = api::Replay::new(&rev, name);
            (request.masks, request.keep_going, request.live) = (mask, keep_going, live);
            let replayed = call(&client, &request)?;
            print(format, &[&replayed], |out, _| render::replayed(out, &replayed))?;
            let Some(first) = replayed.divergences.first() else { return Ok(0) };
            let hint = "--mask ignores dates, durations or a pattern, and --keep-going goes on past a difference";
            failure_if(
                true,
                format!("the replay differs from {rev} at step {}", first.step),
                (!keep_going).then_some(hint),
            )
        }
        Command::Fork { rev, name, count, paused, files_only, reseed, format, edits, permissions } => {
            let (rev, name) = implied::pair(&client, (rev, name), "a name for the fork", Fit::Any)?;
            let mut request = api::Fork::new(&rev, name);
            (request.count, request.paused, request.files_only, request.reseed) = (count, paused, files_only, reseed);
            (request.orders, request.permissions) = (edits.orders(), permissions.read()?);
            print(format, &call(&client, &request)?, render::forked)
        }
        Command::Rollback(rollback) => rollback.run(&client),
        Command::View { rev, port, format } => {
            let rev = if_given(rev)?;
            crate::view::serve(client, rev, port.unwrap_or(0), format).map(|()| 0)
        }
        Command::Log { rev, limit, graph: true, discarded, format, .. } => {
            crate::graph::log(&client, if_given(rev)?, discarded, limit, format)
        }
        Command::Log { rev, limit, oneline, prompts, grep, format, .. } => {
            let (mut request, words) = (api::Log::new(rev_or_sole(rev)?), grep.or(prompts.then(String::new)));
            request.limit = limit.filter(|_| words.is_none());
            let mut steps = call(&client, &request)?;
            if let Some(words) = words {
                steps.retain(|step| {
                    step.commit.events.iter().flat_map(Event::with_undone).any(|it| it.asks_for(&words))
                });
                steps.iter_mut().for_each(|step| step.branch_tokens = None);
                steps.drain(..limit.map_or(0, |limit| steps.len().saturating_sub(limit as usize)));
            }
            print(format, &steps, if oneline { render::log_in_brief } else { render::log })
        }
        Command::Show { rev, request, response, .. } if request || response => {
            let mut request = api::Body::new(rev_or_sole(rev)?);
            request.of_response = response;
            call(&client, &request).map(|()| 0)
        }
        Command::Show { rev, all, format, .. } => {
            let mut request = api::Show::new(rev_or_sole(rev)?);
            request.work_only = !all && !format.json;
            let mut shown = call(&client, &request)?;
            if all && !format.json {
                shown.screen = None;
                shown.changes.iter_mut().for_each(|change| change.left_out = None);
            }
            print(format, &[shown], |out, shown| render::show(out, &shown[0]))
        }
        Command::Diff(diff) => diff.run(&client),
        Command::Cat { rev, path, format } => {
            let (rev, path) = implied::pair(&client, (rev, path), "a path", Fit::InUse)?;
            if !format.json {
                return call(&client, &api::Cat::new(rev, path)).map(|()| 0);
            }
            let (_, bytes) = output_of(&client, &api::Cat::new(rev, &*path))?;
            let file = serde_json::json!({ "path": OsText::from(path), "size": bytes.len(), "content": OsText::from_bytes(bytes) });
            print(format, &[file], |_, _| Ok(()))
        }
        Command::Merge(merge) => merge.run(&client),
        Command::Watch { branches, from, new, no_follow, format } => {
            let mut request = api::Watch::new();
            (request.branches, request.from, request.only_new, request.no_follow) = (branches, from, new, no_follow);
            let mut failure = None;
            let watched = client.call_with(&request, |update| {
                let Update::Notice { notice } = update else { return Ok(()) };
                print(format, &[&notice], |out, _| render::notice(out, &notice))
                    .map(drop)
                    .map_err(|error| io::Error::other(failure.insert(error).to_string()))
            });
            failure.map_or_else(|| Ok(watched.map(|_| 0)?), Err)
        }
        Command::Policy { rev, seatbelt, format, options } => {
            let mut request = api::ShowPolicy::new();
            request.of_new = rev.is_none().then(|| options.create(String::new())).transpose()?;
            request.rev = if_given(rev)?;
            let shown = call(&client, &request)?;
            shown
                .seatbelt_gaps
                .iter()
                .filter(|_| seatbelt)
                .for_each(|gap| eprintln!("warning: in this profile, {gap}"));
            print(format, &[&shown], |out, _| {
                if seatbelt { out.write_all(shown.seatbelt.as_bytes()) } else { render::policy(out, &shown) }
            })
        }
        Command::Release { handler } => call(&client, &api::Release::new(handler)).map(|_| 0),
        Command::Mcp { options } => crate::mcp::serve(client, options.create(String::new())?).map(|()| 0),
        Command::Serve { api: crate::arguments::ServedApi::E2b, port, image, user, permissions } => {
            let settings = crate::e2b::Settings {
                port: port.unwrap_or(0),
                image,
                user,
                permissions: permissions.read_paths(true)?,
            };
            crate::e2b::serve(client, settings).map(|()| 0)
        }
        Command::Schema { of } => {
            let schema = match of {
                Subject::Events => api::events_schema(),
                Subject::Api => coppice_agents::api_schema(),
            };
            Ok(writeln!(io::stdout(), "{schema:#}").map(|()| 0)?)
        }
        Command::Apply(apply) => apply.run(&client),
        Command::Sync(sync) => sync.run(&client),
        Command::Checkout(checkout) => checkout.run(&client),
        Command::Discard { branches, force, format } => {
            let discard = |branch| {
                let mut request = api::Discard::new(branch);
                request.force = force;
                print(format, &[call(&client, &request)?], render::discarded).map(drop)
            };
            branches.into_iter().try_for_each(discard).map(|()| 0)
        }
        Command::Pause { branch, format } => {
            print(format, &[call(&client, &api::Pause::new(branch_or_sole(branch, Fit::InUse)?))?], render::states)
        }
        Command::Resume { branch, format, limits } => {
            let mut request = api::Resume::new(branch_or_sole(branch, Fit::Paused)?);
            request.budget = limits.budget();
            print(format, &[call(&client, &request)?], render::states)
        }
        Command::Port { mut branch, mut port, host_port, close, format } => {
            if let Some(word) = branch.as_ref().filter(|word| port.is_none() && word.parse::<u16>().is_ok())
                && !implied::is_a_branch(&client, word)?
            {
                (port, branch) = (word.parse().ok(), Some(branch_or_sole(None, Fit::InUse)?));
            }
            match (branch, port) {
                (Some(branch), Some(port)) if close => {
                    print(format, &call(&client, &api::ClosePort::new(branch, port))?, |_, _| Ok(()))
                }
                (Some(branch), Some(port)) => {
                    let mut request = api::ForwardPort::new(branch, port);
                    request.host_port = host_port;
                    print(format, &[call(&client, &request)?], |out, ports| writeln!(out, "{}", ports[0].address))
                }
                _ if close || host_port.is_some() => Err(Error::invalid("say which port you mean").into()),
                (branch, _) => {
                    let mut request = api::ListPorts::new();
                    request.branch = branch;
                    print(format, &call(&client, &request)?, render::ports)
                }
            }
        }
        Command::Gc { keep, dry_run, format } => {
            let mut request = api::Collect::new();
            (request.keep_seconds, request.dry_run) = (keep.map(|keep| keep.as_secs()), dry_run);
            print(format, &[call(&client, &request)?], |out, done| render::collected(out, &done[0], dry_run))
        }
        Command::Thin { revs, keep_last, keep_every, dry_run, format } => {
            let mut request = api::Thin::new(revs);
            (request.keep_last, request.keep_every, request.dry_run) = (keep_last, keep_every, dry_run);
            let collect = || call(&client, &api::Collect::new());
            let thinned = call(&client, &request)?;
            let collected = (!dry_run && thinned.steps > 0).then(collect).transpose()?;
            print(format, &[thinned], |out, done| render::thinned(out, &done[0], dry_run, collected.as_ref()))
        }
        Command::Config { name, value, format } => {
            let mut request = api::Configure::new();
            (request.name, request.value) = (name, value);
            print(format, &call(&client, &request)?, render::settings)
        }
        Command::Push { rev, remote, name, with_login, format } => {
            let mut request = api::Push::new(rev, api::Remote::new(&remote));
            (request.name, request.with_login) = (name, with_login);
            print(format, &[call(&client, &request)?], |out, done| render::transferred(out, "Pushed", &done[0]))
        }
        Command::Pull { remote, rev: None, format, .. } => {
            print(format, &call(&client, &api::ListRemote::new(api::Remote::new(&remote)))?, render::remote)
        }
        Command::Pull { remote, rev: Some(rev), name, upstream, format, permissions } => {
            let mut request = api::Pull::new(api::Remote::new(&remote), rev);
            (request.name, request.upstream, request.permissions) =
                (name, Upstream::from(upstream).text(), permissions.read()?);
            print(format, &[call(&client, &request)?], |out, done| render::transferred(out, "Pulled", &done[0]))
        }
        Command::Images { change: None, format } => {
            print(format, &call(&client, &api::ListImages::new())?, render::images)
        }
        Command::Images { change: Some(ImagesCommand::Add { source, format }), .. } => {
            let mut request = api::AddImage::new(api::Image::new(source));
            request.home = std::env::home_dir().map(Into::into);
            print(format, &[call(&client, &request)?], render::images)
        }
        Command::Images {
            change: Some(ImagesCommand::Build { dir, tag, target, build_arg, allow_host, no_cache, format }),
            ..
        } => {
            let folder = std::path::Path::new(".").join(dir).display().to_string();
            let mut request =
                api::BuildImage::new(api::Image::new(target.iter().fold(folder, |it, stage| format!("{it}:{stage}"))));
            request.arguments = build_arg.into_iter().map(|(name, value)| (name, value.to_string())).collect();
            (request.name, request.hosts, request.no_cache) = (tag, allow_host, no_cache);
            request.home = std::env::home_dir().map(Into::into);
            print(format, &[call(&client, &request)?], render::images)
        }
        Command::Images { change: Some(ImagesCommand::Commit { rev, name, format }), .. } => {
            print(format, &[call(&client, &api::CommitImage::new(rev, name))?], render::images)
        }
        Command::Images { change: Some(ImagesCommand::Remove { source, format }), .. } => {
            print(format, &[call(&client, &api::RemoveImage::new(api::Image::new(source)))?], |_, _| Ok(()))
        }
        Command::Ls(format) => print(format, &call(&client, &api::ListBranches::new())?, render::branches),
        Command::Ps { branch, format } => {
            let mut request = api::ListProcesses::new();
            request.branch = branch;
            print(format, &call(&client, &request)?, render::processes)
        }
        Command::Doctor(format) => {
            let findings = coppice_daemon::examine(client.home(), &executable);
            print(format, &findings, render::findings)?;
            let failed: Vec<_> = findings
                .iter()
                .filter(|finding| finding.status == coppice_daemon::Health::Failure)
                .map(|finding| finding.check)
                .collect();
            failure_if(!failed.is_empty(), format!("coppice can't run here: see {}", failed.join(", ")), None)
        }
        Command::Verify(format) => {
            let verified = call(&client, &api::Verify::new())?;
            print(format, &[&verified], |out, _| render::verified(out, &verified))?;
            failure_if(
                !verified.problems.is_empty(),
                "the store is damaged".to_owned(),
                Some("the steps that aren't listed are intact"),
            )
        }
        Command::Daemon(DaemonCommand::Status(format)) => {
            let message = format!("no daemon is running for {}", client.home().path().display());
            failure_if(!client.is_daemon_running(), message, Some("any command on a branch starts one"))?;
            print(format, &[call(&client, &api::Status::new())?], |out, daemons| render::daemon(out, &daemons[0]))
        }
        Command::Daemon(DaemonCommand::Start) => Ok(client.ensure_daemon().map(|()| 0)?),
        Command::Daemon(DaemonCommand::Stop { force }) => {
            let mut request = api::Stop::new();
            request.force = force;
            Updates::default().during(|show| client.stop_daemon_with(&request, show)).map(|_| 0)
        }
        Command::Daemon(DaemonCommand::Log { lines }) => {
            let log = coppice_daemon::read_log(client.home()).context("cannot read the daemon's log")?;
            let (log, mut out) = (String::from_utf8_lossy(&log), std::io::stdout().lock());
            let skipped = lines.map_or(0, |last| log.lines().count().saturating_sub(last));
            log.lines().skip(skipped).try_for_each(|line| writeln!(out, "{}", render::printable(line)))?;
            Ok(0)
        }
        Command::Daemon(DaemonCommand::Run { announce }) => {
            Ok(coppice_daemon::serve(client.home().clone(), announce, host_sessions(&client)).map(|()| 0)?)
        }
        Command::Completions { shell } => crate::help::print_completions(&shell).map(|()| 0),
        Command::Demo => crate::demo::run(&executable).map(|()| 0),
    }
}
