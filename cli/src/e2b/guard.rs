//! Lets in only those who have the key, or a token that was given for it. Loopback is open to every user of the machine, and
//! to every site in a browser.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{HeaderMap, Method, StatusCode, Uri, header};
use axum::middleware::Next;
use axum::response::Response;
use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD, Engine};
use coppice_runtime::api::Actor;
use ring::digest::{SHA256, digest};
use subtle::ConstantTimeEq;

use super::failure::Failure;
use super::records::{Defaults, Sandbox};
use super::{Reply, Server, blocking, sandboxes};

use crate::loopback;

/// A request to `envd`: its sandbox, and the user that it names.
#[derive(Clone)]
pub struct Visit {
    pub sandbox: Sandbox,
    pub actor: Actor,
}

impl Visit {
    /// As under `envd`, a relative path starts at the user's home folder, and an empty one is the working directory.
    pub fn path(&self, path: &str) -> String {
        let home = match self.actor.user.as_deref() {
            None => self.sandbox.defaults.home.clone(),
            Some("root") => "/root".to_owned(),
            Some(other) => format!("/home/{other}"),
        };
        let whole = match path.strip_prefix('~') {
            Some(rest) if rest.is_empty() || rest.starts_with('/') => home + rest,
            _ if path.is_empty() => return ".".to_owned(),
            _ if path.starts_with('/') => path.to_owned(),
            _ => format!("{home}/{path}"),
        };
        let mut names = Vec::new();
        for name in whole.split('/').filter(|name| !["", "."].contains(name)) {
            if name == ".." {
                names.pop();
            } else {
                names.push(name);
            }
        }
        format!("/{}", names.join("/"))
    }

    /// `envd` works on files as root, whichever user is named.
    pub fn file_actor(&self) -> Actor {
        let Defaults { is_on_image, user, .. } = &self.sandbox.defaults;
        Actor { user: (*is_on_image && user != "root").then(|| "0".to_owned()), service: None }
    }

    /// Who is given what is made.
    pub fn owner(&self) -> Option<String> {
        let Defaults { is_on_image, user, .. } = &self.sandbox.defaults;
        is_on_image.then(|| self.actor.user.as_ref().unwrap_or(user).clone())
    }
}

pub fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

pub fn query(uri: &Uri) -> BTreeMap<String, String> {
    url::form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes()).into_owned().collect()
}

pub fn is_secret(given: Option<&str>, secret: &str) -> bool {
    given.is_some_and(|given| given.as_bytes().ct_eq(secret.as_bytes()).into())
}

pub fn sha256(text: &str) -> String {
    BASE64_STANDARD_NO_PAD.encode(digest(&SHA256, text.as_bytes()))
}

fn unauthorized(message: &str) -> Failure {
    Failure::new(StatusCode::UNAUTHORIZED, message)
}

pub async fn check_host(request: Request, next: Next) -> Reply<Response> {
    loopback::host(request.headers()).map_err(|cause| Failure::new(StatusCode::FORBIDDEN, cause))?;
    Ok(next.run(request).await)
}

pub async fn check_key(State(server): State<Arc<Server>>, request: Request, next: Next) -> Reply<Response> {
    if !is_secret(text(request.headers(), "x-api-key"), &server.key) {
        return Err(unauthorized("the API key isn't the one that `coppice serve e2b` printed"));
    }
    Ok(next.run(request).await)
}

/// The sandbox whose token has signed a file's URL. Such a URL names no sandbox.
fn signer(server: &Server, request: &Request) -> Reply<Sandbox> {
    let query = query(request.uri());
    let field = |name: &str| query.get(name).map(String::as_str);
    let (path, user) = (field("path").unwrap_or_default(), field("username").unwrap_or_default());
    let operation = if request.method() == Method::GET { "read" } else { "write" };
    let expiry = field("signature_expiration");
    let has_signed = |sandbox: &Sandbox| {
        let signed = [path, operation, user, &sandbox.access_token].into_iter().chain(expiry);
        is_secret(field("signature"), &format!("v1_{}", sha256(&Vec::from_iter(signed).join(":"))))
    };
    let sandbox = server.sandboxes.matching(has_signed).pop().ok_or_else(|| unauthorized("invalid signature"))?;
    if expiry.is_some_and(|time| !time.parse().is_ok_and(|time: i64| time >= jiff::Timestamp::now().as_second())) {
        return Err(unauthorized("signature is already expired"));
    }
    Ok(sandbox)
}

fn actor(sandbox: &Sandbox, name: Option<String>) -> Reply<Actor> {
    let is_own = |name: &String| {
        *name == sandbox.defaults.user
            || !sandbox.defaults.is_on_image && *name == "root" && rustix::process::geteuid().is_root()
    };
    match name.filter(|name| !name.is_empty() && !is_own(name)) {
        Some(name) if !sandbox.defaults.is_on_image => {
            Err(Failure::unsupported(format!("the user {name} in a sandbox on the host's files; serve with --image")))
        }
        user => Ok(Actor { user, service: None }),
    }
}

/// Gives the request its [`Visit`].
pub async fn find_sandbox(State(server): State<Arc<Server>>, mut request: Request, next: Next) -> Reply<Response> {
    let (headers, is_for_files) = (request.headers(), request.uri().path() == "/files");
    let (mut sandbox, user) = match (text(headers, "e2b-sandbox-id"), text(headers, "x-access-token")) {
        (_, None) if is_for_files && query(request.uri()).contains_key("signature") => {
            (signer(&server, &request)?, None)
        }
        (Some(id), token @ Some(_)) => {
            let sandbox = server.sandboxes.get(id).ok_or_else(Failure::gone)?;
            if !is_secret(token, &sandbox.access_token) {
                return Err(unauthorized("the access token isn't this sandbox's"));
            }
            let login = text(headers, header::AUTHORIZATION.as_str()).and_then(|it| it.strip_prefix("Basic "));
            let login = login.and_then(|login| String::from_utf8(BASE64_STANDARD.decode(login).ok()?).ok());
            (sandbox, login.map(|login| login.split(':').next().unwrap_or_default().to_owned()))
        }
        _ => return Err(unauthorized("this needs a sandbox's id and its access token")),
    };
    if sandbox.is_paused {
        sandbox = blocking(move || sandboxes::wake_for_traffic(&server, sandbox)).await?;
    }
    let user = if is_for_files { query(request.uri()).remove("username") } else { user };
    let visit = Visit { actor: actor(&sandbox, user)?, sandbox };
    request.extensions_mut().insert(visit);
    Ok(next.run(request).await)
}
