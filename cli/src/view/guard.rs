//! Lets in only the user's own page. Loopback is open to every user of the machine, and to every site in a browser.

use std::fmt;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{HeaderName, HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use subtle::ConstantTimeEq;

use crate::loopback;

/// Trusted types make the browser refuse any string as markup, should the page ever offer one.
const CONTENT_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

const HEADERS: [(HeaderName, &str); 4] = [
    (header::CONTENT_SECURITY_POLICY, CONTENT_POLICY),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::REFERRER_POLICY, "same-origin"),
    (header::CACHE_CONTROL, "no-store"),
];

/// The first part of every path. It isn't a cookie, since a browser sends those to a host's other ports too.
pub struct Token(String);

impl Token {
    pub fn new() -> anyhow::Result<Self> {
        loopback::random_hex(32).map(Self)
    }
}

impl fmt::Display for Token {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

fn check(token: &Token, request: &Request) -> Result<(), &'static str> {
    let host = loopback::host(request.headers())?;
    if request.headers().get_all(header::ORIGIN).iter().any(|origin| *origin != format!("http://{host}")) {
        return Err("the Origin header names another site");
    }
    let given = request.uri().path().split('/').nth(1).unwrap_or_default();
    if !bool::from(given.as_bytes().ct_eq(token.0.as_bytes())) {
        return Err("the token is missing or wrong: open the whole address that `coppice view` printed");
    }
    Ok(())
}

pub async fn admit(State(token): State<Arc<Token>>, request: Request, next: Next) -> Response {
    let mut response = match check(&token, &request) {
        Ok(()) => next.run(request).await,
        Err(cause) => (StatusCode::FORBIDDEN, format!("error: {cause}\n")).into_response(),
    };
    response.headers_mut().extend(HEADERS.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}
