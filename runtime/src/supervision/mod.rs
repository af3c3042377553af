//! Asks a branch's gates, reviews and handlers about an effect. Whatever goes wrong with that is a refusal.

mod handlers;
mod hooks;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use coppice_gateway::Keys;
use coppice_sandbox::Policy;
use coppice_trace::effect::{Effect, EffectKind, Hook, Reversibility, Verdict};
use coppice_trace::{Decision, Event, Handler, OsText};
pub use handlers::Handlers;

use crate::Error;
use crate::api::{Change, Intent};
use crate::egress;
use crate::live::Alarm;
use crate::runtime::Runtime;

const TIMEOUT: Duration = Duration::from_mins(1);
/// How much longer a verdict is awaited when the branch is wanted for something else.
const GRACE: Duration = Duration::from_secs(3);
const LOOK: Duration = Duration::from_millis(50);

struct Patience<'a> {
    start: Instant,
    timeout: Duration,
    is_interrupted: &'a dyn Fn() -> bool,
    interrupted: Option<Instant>,
}

impl<'a> Patience<'a> {
    fn new(timeout_ms: Option<u64>, is_interrupted: &'a dyn Fn() -> bool) -> Self {
        Self {
            start: Instant::now(),
            timeout: timeout_ms.map_or(TIMEOUT, Duration::from_millis),
            is_interrupted,
            interrupted: None,
        }
    }

    /// How long to wait before asking again, or why not to.
    fn next_spell(&mut self) -> Result<Duration, String> {
        if (self.is_interrupted)() && self.interrupted.get_or_insert_with(Instant::now).elapsed() > GRACE {
            return Err("it was interrupted".to_owned());
        }
        let left = self.timeout.checked_sub(self.start.elapsed());
        left.map(|left| left.min(LOOK)).ok_or_else(|| format!("it timed out after {:?}", self.timeout))
    }
}

pub fn check_hook(hook: &Hook, what: &str) -> Result<(), Error> {
    let fault = match hook {
        Hook { command, .. } if command.trim().is_empty() || command.contains('\0') => {
            "is empty, or has a NUL byte".to_owned()
        }
        Hook { dir, .. } if dir.path().is_relative() || !dir.path().is_dir() => {
            format!("is to run in {dir}, which is no folder's absolute path")
        }
        Hook { timeout_ms: Some(0), .. } => "has a timeout of 0".to_owned(),
        _ => return Ok(()),
    };
    Err(Error::invalid(format!("the {what} {fault}")))
}

#[derive(Clone)]
pub struct Supervisor {
    pub runtime: Arc<Runtime>,
    pub branch: String,
    pub policy: Arc<Policy>,
}

impl Supervisor {
    fn hooks(&self, kind: EffectKind) -> (&'static str, &[Hook]) {
        if kind == EffectKind::Step { ("review", &self.policy.reviews) } else { ("gate", &self.policy.gates) }
    }

    fn handlers(&self, kind: EffectKind) -> coppice_trace::Result<Vec<Handler>> {
        let all = self.runtime.store.refs(|refs| refs.handlers(&self.branch))?;
        Ok(all.into_iter().filter(|handler| handler.effects.contains(&kind)).collect())
    }

    pub fn attends_to(&self, kind: EffectKind) -> bool {
        !self.hooks(kind).1.is_empty() || !self.handlers(kind).is_ok_and(|handlers| handlers.is_empty())
    }

    pub fn announce(&self, event: Event) {
        self.runtime.announce(&self.branch, event);
    }

    pub fn decide(&self, effect: Effect, changes: Option<Vec<Change>>, interrupt: &Alarm) -> Decision {
        self.ask(Intent { branch: self.branch.clone(), effect, changes, namespace: None }, interrupt)
    }

    pub fn decide_call(&self, effect: Effect, namespace: Option<String>) -> Decision {
        self.ask(Intent { branch: self.branch.clone(), effect, changes: None, namespace }, &Alarm::default())
    }

    /// The first verdict stands that doesn't allow.
    fn ask(&self, intent: Intent, interrupt: &Alarm) -> Decision {
        let kind = intent.effect.kind();

        // A rollback or discard has no use for the step, but a stop must keep it.
        let interrupt = &|| interrupt.has_rung() && !(kind == EffectKind::Step && self.runtime.is_stopping());
        let (title, hooks) = self.hooks(kind);
        if let Err(reason) = hooks.iter().try_for_each(|hook| self.run_hook(hook, &intent, interrupt)) {
            return Decision::refusal(title, reason);
        }
        let handlers = match self.handlers(kind) {
            Ok(handlers) => handlers,
            Err(error) => return Decision::refusal("policy", format!("its handlers can't be listed: {error}")),
        };
        let mut marks = Vec::new();
        for handler in handlers {
            let name = &handler.name;
            match self.runtime.handlers.ask(name, &intent, interrupt) {
                Ok(Verdict::Allow { mark }) => marks.extend(mark),
                Ok(verdict) => return Decision { by: handler.name, verdict },
                Err(Some(reason)) => return Decision::refusal(name, reason),
                Err(None) if self.handlers(kind).is_ok_and(|now| !now.contains(&handler)) => {}
                Err(None) => {
                    return Decision::refusal(
                        name,
                        format!(
                            "the handler has gone, and refuses until it is back or `coppice release {name}` is run"
                        ),
                    );
                }
            }
        }
        let mark = Reversibility::strongest(marks);
        Decision { by: String::new(), verdict: Verdict::Allow { mark } }
    }

    pub fn run_hook(
        &self,
        hook: &Hook,
        input: &impl serde::Serialize,
        interrupt: &dyn Fn() -> bool,
    ) -> Result<(), String> {
        let input = serde_json::to_vec(input).expect("events have only string keys");
        hooks::run(&self.runtime, hook, self.environment(), input, Patience::new(hook.timeout_ms, interrupt))
    }

    /// The branch's, with what it takes to reach the store and a model from the host.
    fn environment(&self) -> BTreeMap<String, OsText> {
        let mut env = self.policy.hook_env.as_ref().unwrap_or(&self.policy.env).clone();
        egress::VARIABLES.iter().for_each(|name| _ = env.remove(*name));
        env.extend(
            std::env::vars_os().filter_map(|(name, value)| {
                Some((name.into_string().ok().filter(|name| name != "PATH")?, value.into()))
            }),
        );
        env.insert("COPPICE_HOME".to_owned(), self.runtime.home.path().into());
        let Keys { openai, anthropic, .. } = self.runtime.slot(&self.branch).glance.lock().keys.clone();
        env.extend(
            Keys::VARIABLES
                .into_iter()
                .zip([openai, anthropic])
                .filter_map(|(name, key)| Some((name.to_owned(), key?.into()))),
        );
        env
    }
}
