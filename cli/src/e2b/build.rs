//! Builds a template: its steps become a Dockerfile, and a branch on that image is paused once its start command is ready.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use coppice_runtime::api::{self, Following};
use coppice_runtime::{Error, OsText};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::failure::{Failure, parse, refuse_rest};
use super::records::{Build, BuildStatus, Defaults, Folder, branch_of};
use super::sandboxes::{self, Asked};
use super::{Reply, Server, network, templates};

pub const BASE: &str = "base";
/// What the SDKs call E2B's own image.
const BASE_IMAGE: &str = "e2bdev/base";
const USER: &str = "user";
const HOME: &str = "/home/user";
const READY_TIMEOUT: Duration = Duration::from_mins(5);
const READY_INTERVAL: Duration = Duration::from_millis(200);
/// Gives an image E2B's usual user, with `sh` alone.
const ADD_USER: &str = r#"has() { while IFS=: read -r name _ id _; do [ "$name" = "$2" -o "$id" = "$2" ] && return; done <$1; false; }
mkdir -p /etc/sudoers.d /home/user; : >>/etc/group >>/etc/passwd
if ! has /etc/passwd user; then
    n=1000; while has /etc/passwd $n || has /etc/group $n; do n=$((n + 1)); done
    echo "user:x:$n:$n::/home/user:/bin/bash" >>/etc/passwd; echo "user:x:$n:" >>/etc/group
    [ ! -e /etc/shadow ] || echo 'user:*:1:0:99999:7:::' >>/etc/shadow
    chown $n:$n /home/user
fi
echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/user"#;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Recipe {
    from_image: Option<String>,
    from_template: Option<String>,
    force: bool,
    steps: Vec<Step>,
    start_cmd: Option<String>,
    ready_cmd: Option<String>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Step {
    #[serde(rename = "type")]
    kind: String,
    args: Vec<String>,
    files_hash: Option<String>,
    force: bool,
}

/// One build while it runs.
struct Builder<'a> {
    server: &'a Server,
    template: String,
    id: String,
    /// As the SDKs name it: `base`, a number from 1, or `finalize`.
    step: String,
}

/// A Dockerfile's lines, each with its step.
#[derive(Default)]
struct Lines(Vec<(String, String)>);

/// One word of a Dockerfile. With `expands`, its variables are filled in.
fn word(text: &str, expands: bool) -> Result<String> {
    ensure!(!text.contains(['\n', '\r']), "{text:?} has a line break");
    let escaped = text.replace('\\', r"\\").replace('"', "\\\"");
    Ok(format!("\"{}\"", if expands { escaped } else { escaped.replace('$', r"\$") }))
}

/// A source up to its first pattern. The SDK has uploaded only what matches.
fn before_pattern(source: &str) -> String {
    let names = source.split('/').take_while(|name| !name.contains(['*', '?', '[', '{']));
    format!("./{}", Vec::from_iter(names).join("/"))
}

/// The name of the image of a template's latest build.
pub fn image_of(template: &str) -> String {
    format!("e2b-{template}")
}

/// An empty project at E2B's home folder, on the host's files.
pub fn on_the_host(name: String) -> api::Create {
    let mut create = api::Create::new(name, HOME);
    (create.is_empty, create.umask) = (true, Some(0o022));
    create.env.extend([("HOME", HOME), ("USER", USER)].map(|(name, value)| (name.to_owned(), value.into())));
    create
}

impl Builder<'_> {
    fn change(&self, change: impl FnOnce(&mut Build)) -> Result<()> {
        self.server.templates.change(&self.template, |it| it.builds.get_mut(&self.id).map(change)).map(drop)
    }

    fn log(&self, line: String) -> Result<()> {
        self.change(|build| build.log.push((Timestamp::now(), line)))
    }

    /// The image to start from, with its user and working directory.
    fn origin(&self, recipe: &Recipe) -> Result<(String, String)> {
        let server = self.server;
        let from =
            match (&recipe.from_template, recipe.from_image.as_deref().unwrap_or(BASE_IMAGE), &server.settings.image) {
                (Some(reference), ..) => {
                    let (template, id) =
                        templates::ready(server, reference).map_err(|it| Error::not_found(it.message))?;
                    let is_on_image = template.builds[&id].defaults.is_on_image;
                    ensure!(
                        is_on_image,
                        "{reference} has the host's files, so nothing can be built on it; serve with --image"
                    );
                    server.call(&api::CommitImage::new(branch_of(&id), branch_of(&id)))?;
                    return Ok((branch_of(&id), template.builds[&id].defaults.user.clone()));
                }
                (_, BASE_IMAGE, Some(own)) => match Path::new(own).canonicalize() {
                    Ok(path) => path.display().to_string(),
                    Err(_) => own.clone(),
                },
                (_, image, _) => {
                    let is_of_host = image.starts_with(['/', '.'])
                        || image
                            .split_once(':')
                            .is_some_and(|(kind, _)| ["oci", "oci-archive", "docker-archive"].contains(&kind));
                    ensure!(!is_of_host, "{image} is a path of the host's; name it with `coppice images build --tag`");
                    image.to_owned()
                }
            };
        Ok((from, USER.to_owned()))
    }

    /// Writes the Dockerfile and its uploads to `folder`. Returns its lines' steps and its last user.
    fn write_dockerfile(&mut self, recipe: &Recipe, folder: &Path) -> Result<(Lines, String)> {
        let ((from, mut user), mut sources, mut lines) = (self.origin(recipe)?, Lines::default(), Lines::default());
        let mut first = vec![format!("FROM {}", word(&from, false)?), "USER root".to_owned()];
        first.push(format!("RUN {}", json!(["/bin/sh", "-ec", ADD_USER])));
        first.extend(recipe.from_template.is_none().then(|| format!("WORKDIR {HOME}")));
        lines.0.extend(first.into_iter().map(|line| (BASE.to_owned(), line)));
        for (number, Step { kind, args, files_hash, .. }) in (1..).zip(&recipe.steps) {
            self.step = number.to_string();
            let argument = |place: usize| args.get(place).map(String::as_str).filter(|it| !it.is_empty());
            let needed = |place| argument(place).with_context(|| format!("{kind} lacks an argument"));
            let api::Permissions { gates, reviews, .. } = &self.server.settings.permissions;
            ensure!(
                gates.is_empty() && reviews.is_empty() || !["RUN", "COPY"].contains(&&**kind),
                "no gate or review sees a build, so this server takes no {kind}; name an image from `coppice images build`"
            );
            let mut actor = user.clone();
            let line = match &**kind {
                "RUN" => {
                    actor = argument(1).map_or(actor, str::to_owned);
                    format!("RUN {}", json!(["/bin/bash", "-c", needed(0)?]))
                }
                "USER" => {
                    user = needed(0)?.to_owned();
                    continue;
                }
                "WORKDIR" => format!("WORKDIR {}", word(needed(0)?, true)?),
                "ENV" => {
                    let pair = |pair: &[String]| Ok(format!(" {}={}", word(&pair[0], false)?, word(&pair[1], true)?));
                    format!("ENV{}", args.chunks_exact(2).map(pair).collect::<Result<String>>()?)
                }
                "COPY" => {
                    let upload = templates::upload_at(self.server, files_hash.as_deref().unwrap_or_default());
                    std::fs::hard_link(upload.map_err(|it| Error::invalid(it.message))?, folder.join(&self.step))
                        .context("its files haven't been uploaded")?;
                    let stage = [format!("FROM scratch AS files{number}"), format!("ADD {number} /")];
                    sources.0.extend(stage.map(|line| (self.step.clone(), line)));
                    let options = [("chown", argument(2).or(Some(&user))), ("chmod", argument(3))];
                    let options = options.iter().filter_map(|(name, value)| Some((name, (*value)?)));
                    let options = options.map(|(name, value)| Ok(format!(" --{name}={}", word(value, false)?)));
                    let paths = json!([word(&before_pattern(needed(0)?), false)?, word(needed(1)?, true)?]);
                    format!("COPY --from=files{number}{} {paths}", options.collect::<Result<String>>()?)
                }
                other => bail!("coppice doesn't support the step {other:?}"),
            };
            lines.0.extend([format!("USER {}", word(&actor, false)?), line].map(|line| (self.step.clone(), line)));
        }
        let user = self.server.settings.user.clone().unwrap_or(user);
        lines.0.push((self.step.clone(), format!("USER {}", word(&user, false)?)));
        sources.0.extend(lines.0);
        std::fs::write(
            folder.join("Dockerfile"),
            String::from_iter(sources.0.iter().flat_map(|(_, line)| [line, "\n"])),
        )?;
        Ok((sources, user))
    }

    fn build_image(&mut self, recipe: &Recipe) -> Result<(api::Image, String)> {
        let folder = tempfile::tempdir_in(Folder::path_in(self.server.client.home()))?;
        let (Lines(lines), user) = self.write_dockerfile(recipe, folder.path())?;
        let name = image_of(&self.template);
        let mut request = api::BuildImage::new(api::Image::new(folder.path().to_string_lossy()));
        (request.name, request.hosts) = (Some(name.clone()), self.server.most_hosts.clone());
        request.no_cache = recipe.force || recipe.steps.iter().any(|step| step.force);
        request.home = std::env::home_dir().map(Into::into);
        self.log(format!("Building {} steps", recipe.steps.len()))?;
        self.step = BASE.to_owned();
        let Err(error) = self.server.call(&request) else { return Ok((api::Image::new(name), user)) };
        let at_line = error.message.split_once(": line ").and_then(|(_, rest)| rest.split_once(": "));
        let at_step =
            at_line.and_then(|(line, cause)| Some((&lines.get(line.parse::<usize>().ok()?.checked_sub(1)?)?.0, cause)));
        let Some((step, cause)) = at_step else { bail!(error) };
        self.step.clone_from(step);
        let failed = step.parse::<usize>().ok().and_then(|number| recipe.steps.get(number - 1));
        let message = match failed.filter(|step| step.kind == "RUN").map(|step| &step.args[..]) {
            // In E2B's words, which its clients look for.
            Some([line, user]) if cause.contains("has no user") => {
                format!("failed to run command '{line}': command failed: unauthenticated: invalid username: '{user}'")
            }
            Some([line, ..]) => format!("failed to run command '{line}': {}", cause.trim_start_matches("RUN: ")),
            _ => cause.to_owned(),
        };
        bail!(error.hint.into_iter().fold(Error::failed(message), Error::hint))
    }

    /// Starts a command in the template's branch. Returns its status and the end of its output, if it has ended.
    fn run(&self, line: &str, following: Following) -> Result<api::Joined> {
        let mut spawn = api::Spawn::new(branch_of(&self.id));
        (spawn.program, spawn.following) = (["/bin/bash", "-c", line].map(OsText::from).into(), following);
        spawn.timeout_ms = (following == Following::Foreground).then_some(READY_TIMEOUT.as_millis() as u64);
        Ok(self.server.call(&spawn)?)
    }

    /// Fails if the start command has failed.
    fn check_start(&self, id: &str) -> Result<()> {
        let branch = branch_of(&self.id);
        if id.is_empty() || self.server.call(&api::ListSpawned::new(&branch))?.iter().any(|it| it.id == id) {
            return Ok(());
        }
        let (ended, output) = crate::updates::output_of(&self.server.client, &api::Join::new(branch, id))?;
        let last = String::from_utf8_lossy(&output[output.len().saturating_sub(2000)..]);
        ensure!(
            ended.status == Some(0),
            "the start command ended with status {}\n{last}",
            ended.status.unwrap_or_default()
        );
        Ok(())
    }

    /// With no recipe, the template is on the host's files.
    fn perform(&mut self, recipe: Option<&Recipe>, memory_mb: Option<u64>) -> Result<()> {
        let (server, branch) = (self.server, branch_of(&self.id));
        let (mut create, mut user) = (on_the_host(branch.clone()), USER.to_owned());
        if let Some(recipe) = recipe {
            create = api::Create::new(&branch, "");
            (create.dir, create.umask) = (OsText::default(), Some(0o022));
            (create.image, user) = self.build_image(recipe).map(|(image, user)| (Some(image), user))?;
        }
        self.step = "finalize".to_owned();
        let hosts = network::usual_hosts(server, recipe.is_some());
        create.permissions = server.settings.permissions.clone();
        create.permissions.hosts = Some(hosts.clone());
        create.permissions.memory = memory_mb.map(|size| size << 20).into_iter().chain(create.permissions.memory).min();
        server.call(&create)?;

        let [start, ready] = recipe.map_or([None; 2], |it| [it.start_cmd.as_deref(), it.ready_cmd.as_deref()]);
        let started = start.map(|line| self.run(line, Following::Background)).transpose()?.unwrap_or_default();
        let since = Instant::now();
        while let Some(line) = ready
            && self.run(line, Following::Foreground)?.status != Some(0)
        {
            self.check_start(&started.id)?;
            ensure!(since.elapsed() < READY_TIMEOUT, "the ready command hasn't succeeded in {READY_TIMEOUT:?}");
            std::thread::sleep(READY_INTERVAL);
        }
        self.check_start(&started.id)?;
        server.call(&api::Pause::new(&branch))?;

        let mut show = api::ShowPolicy::new();
        show.rev = Some(branch);
        let home = server.call(&show)?.policy.env.get("HOME").map_or_else(|| HOME.to_owned(), OsText::to_string);
        let defaults = Defaults { user, home, is_on_image: recipe.is_some(), hosts, memory_mb, ..Defaults::default() };
        self.log("The template is ready".to_owned())?;
        Ok(templates::publish(server, &self.template, &self.id, defaults).map_err(|it| Error::failed(it.message))?)
    }

    fn finish(mut self, recipe: Option<&Recipe>, memory_mb: Option<u64>) -> Result<()> {
        let Err(error) = self.perform(recipe, memory_mb).map_err(Error::from) else { return Ok(()) };
        sandboxes::discard(self.server, &branch_of(&self.id))?;
        let (step, message) = (self.step.clone(), Failure::from(error.clone()).message);
        self.change(|build| build.status = BuildStatus::Failed { step, message })?;
        Err(error.into())
    }
}

pub fn start(server: &Arc<Server>, asked: Asked) -> Reply<Response> {
    let (build, recipe) = (templates::build_in(server, &asked)?, parse::<Recipe>(&asked.body)?);
    refuse_rest(&recipe.rest, &[])?;
    let (server, template, id) = (server.clone(), asked.path[0].clone(), asked.path[1].clone());
    let was = server.templates.change(&template, |it| {
        let build = it.builds.get_mut(&id).filter(|build| build.status == BuildStatus::Waiting);
        build.map(|build| build.status = BuildStatus::Building)
    })?;
    was.flatten().ok_or_else(|| Failure::invalid("the build has been started already"))?;
    // The build's status has any failure.
    let work = move || {
        Builder { server: &server, template, id, step: BASE.to_owned() }.finish(Some(&recipe), build.defaults.memory_mb)
    };
    std::thread::Builder::new().spawn(work).context("cannot start a thread")?;
    Ok(StatusCode::ACCEPTED.into_response())
}

/// Makes the template `base` anew, and says what it is. The builds that an earlier server left unfinished have failed.
pub fn make_base(server: &Server) -> Result<String> {
    for template in server.templates.matching(|_| true) {
        for (id, _) in
            template.builds.iter().filter(|(_, it)| matches!(it.status, BuildStatus::Waiting | BuildStatus::Building))
        {
            let (step, message) = (BASE.to_owned(), "the server ended during the build".to_owned());
            sandboxes::discard(server, &branch_of(id))?;
            let builder = Builder { server, template: template.id.clone(), id: id.clone(), step: step.clone() };
            builder.change(|build| build.status = BuildStatus::Failed { step, message })?;
        }
    }
    let (template, id) =
        templates::add_build(server, Some(BASE), Build::default()).map_err(|it| Error::failed(it.message))?;
    let recipe = server.settings.image.as_ref().map(|_| Recipe::default());
    Builder { server, template, id, step: BASE.to_owned() }
        .finish(recipe.as_ref(), None)
        .context("cannot make the template base")?;
    let hosts = Vec::from_iter(network::usual_hosts(server, recipe.is_some()).iter().map(ToString::to_string));
    let root = server.settings.image.as_deref().unwrap_or("this machine's programs (or pass --image)");
    let hosts = if hosts.is_empty() { "no host (or pass --allow-host)".to_owned() } else { hosts.join(", ") };
    Ok(format!("The template base has {root}, and reaches {hosts}."))
}
