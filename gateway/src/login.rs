//! An agent's own login. The agent presents it, and the gateway only decides whether that request may leave. It never adds one.

use std::sync::Arc;

use coppice_trace::Id;

use crate::gateway::Gateway;
use crate::request::Request;
use crate::screen::Clearance;

/// How the reason starts for which a run pauses until its login is renewed. After `; ` follows how to do that.
pub const LOGIN_EXPIRED: &str = "has a login that has expired";
pub(crate) const UNAUTHORIZED: u16 = 401;

/// The login as the host has it.
pub struct CurrentLogin {
    pub token: Option<String>,
    /// Also true if there is no token.
    pub has_expired: bool,
    /// The name of its vendor's upstream, and the server that takes it.
    pub name: String,
    pub server: String,
    /// What the user does on the host to renew it.
    pub renew: String,
}

pub trait LoginSource: Send {
    /// Reads the host's login. Once this returns, the agent's copy has that login too.
    fn current(&mut self) -> CurrentLogin;
}

#[derive(Default)]
pub(crate) struct LoginState {
    source: Option<Box<dyn LoginSource>>,
    /// The digest of a token that the server has turned down since the run last went on.
    rejected: Option<Id>,
    /// Why a request waits.
    pub lapse: Option<String>,
}

/// What becomes of a request, as far as a login decides that.
pub(crate) enum Passage {
    /// It has no token that the agent was given as its login.
    Plain,
    /// It goes to its vendor as it is.
    Vendor(CurrentLogin),
    /// Its upstream isn't the vendor's, so it goes without the login.
    Stripped,
    /// It has an earlier token. Status 401 makes the agent read the new one.
    Outdated,
    /// The login has expired or was turned down, so it waits for the user to renew that.
    Lapsed,
}

fn digest(token: &str) -> Id {
    Id::of(token.as_bytes())
}

fn bearer_of(request: &Request) -> Option<&str> {
    Some(request.head.header("authorization")?.split_once(' ')?.1.trim())
}

impl LoginState {
    pub fn start_afresh(&mut self) {
        (self.rejected, self.lapse) = (None, None);
    }
}

impl Gateway {
    pub fn set_login(&mut self, source: Box<dyn LoginSource>) {
        self.login.source = Some(source);
        self.current_login();
    }

    fn current_login(&mut self) -> Option<CurrentLogin> {
        let current = self.login.source.as_mut()?.current();
        let given = current.token.as_deref().map(digest);
        self.steering.logins.extend(given.filter(|given| !self.steering.logins.contains(given)));
        Some(current)
    }

    /// What the user has to do, if the agent's login is known to have expired.
    pub fn renewal_of_login(&mut self) -> Option<String> {
        let upstreams = self.steering.upstreams().ok()?;
        let current =
            self.current_login().filter(|it| it.has_expired && upstreams.may_have_login(&it.name, &it.server))?;
        Some(current.renew)
    }

    pub(crate) fn passage_of(&mut self, request: &Request) -> Passage {
        let Some(presented) = bearer_of(request).filter(|token| self.steering.logins.contains(&digest(token))) else {
            return Passage::Plain;
        };
        let (Ok(upstreams), Some(current)) = (self.steering.upstreams(), self.current_login()) else {
            // A pulled step has no login of this user's. Whoever pulled it has chosen its upstream.
            return Passage::Plain;
        };
        if !upstreams.may_have_login(&current.name, &current.server) {
            return Passage::Stripped;
        }
        match current
            .token
            .as_deref()
            .filter(|token| !current.has_expired && self.login.rejected != Some(digest(token)))
        {
            Some(token) if token == presented => Passage::Vendor(current),
            Some(_) => Passage::Outdated,
            None => {
                self.login.lapse = Some(format!("{LOGIN_EXPIRED}; {}", current.renew));
                Passage::Lapsed
            }
        }
    }

    /// Takes back each model request whose login the server has turned down, before the agent learns of that.
    /// Returns whether there was one.
    pub(crate) fn take_back_unauthorized(&mut self) -> bool {
        let mut has_taken_back = false;
        for exchange in self.connections.iter_mut().filter_map(|connection| connection.exchange.as_mut()) {
            let Some(asking) = exchange.asking.as_ref().filter(|it| it.clearance == Clearance::IfAuthorized) else {
                continue;
            };
            let answer = Arc::clone(&asking.answer);
            let progress = answer.progress();
            match progress.head.as_ref().map(|head| head.status) {
                None if progress.ending.is_none() => {}
                Some(UNAUTHORIZED) => {
                    self.login.rejected = bearer_of(&exchange.request).map(digest);
                    (exchange.asking, has_taken_back) = (None, true);
                    self.steering.allowance.refund_step();
                }
                _ => exchange.asking.iter_mut().for_each(|asking| asking.clearance = self.steering.first_clearance()),
            }
        }
        has_taken_back
    }
}
