//! Scripts for the built-in agent's model.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::{Value, json};

use crate::survival::dedent;
use crate::{Asked, End, Finished, Line, Model, Rig, await_that};

/// Holds a model's reply back until the test lets it go.
#[derive(Clone, Default)]
pub struct Latch(Arc<[AtomicBool; 2]>);

impl Latch {
    /// An interceptor for [`Model::playing_unless`], which holds the requests that `is_held` picks until the latch is open.
    pub fn holding(&self, is_held: fn(&Asked) -> bool) -> impl Fn(&Asked, &mut Line) -> bool + use<> {
        let flags = self.0.clone();
        move |asked, _| {
            if is_held(asked) {
                flags[0].store(true, Ordering::SeqCst);
                await_that("the latch is open", || flags[1].load(Ordering::SeqCst));
            }
            false
        }
    }

    #[track_caller]
    pub fn await_arrival(&self) {
        await_that("the model is asked", || self.0[0].load(Ordering::SeqCst));
    }

    pub fn open(&self) {
        self.0[1].store(true, Ordering::SeqCst);
    }
}

impl Asked {
    /// Each message's role and text, in any protocol. Thoughts are left out.
    pub fn said(&self) -> Vec<(String, String)> {
        let read = |message: &Value| {
            let blocks = message["content"].as_array().or(message["parts"].as_array());
            let block = blocks.and_then(|blocks| blocks.last()).unwrap_or(message);
            let result = block.pointer("/functionResponse/response").and_then(|it| it.as_object()?.values().next());
            let role = match message["role"].as_str() {
                _ if block["type"] == "tool_result" || result.is_some() || block.get("output").is_some() => "tool",
                _ if message["type"] == "reasoning" => "system",
                None | Some("model") => "assistant",
                Some(role) => role,
            };
            let text = result
                .into_iter()
                .chain(["content", "text", "output"].map(|name| &block[name]))
                .find_map(Value::as_str);
            (role.to_owned(), text.unwrap_or_default().to_owned())
        };
        self.messages().iter().map(read).filter(|(role, _)| role != "system").collect()
    }

    pub fn last(&self) -> String {
        self.said().pop().unwrap().1
    }

    /// Whether this request starts with all of `earlier`, so that a prompt cache could serve that part.
    pub fn extends(&self, earlier: &Self) -> bool {
        let [ours, theirs] = [self, earlier].map(|asked| {
            serde_json::from_str::<Value>(&asked.body.replace(r#""cache_control":{"type":"ephemeral"},"#, "")).unwrap()
        });
        let messages =
            |of: &Value| ["messages", "input", "contents"].iter().find_map(|name| of[name].as_array().cloned());
        ["model", "tools", "system", "instructions", "systemInstruction"]
            .iter()
            .all(|field| ours[field] == theirs[field])
            && messages(&ours).unwrap().starts_with(&messages(&theirs).unwrap())
    }
}

pub fn keep_their_prefix(requests: &[Asked]) -> bool {
    requests.len() > 1 && requests.windows(2).all(|pair| pair[1].extends(&pair[0]))
}

impl Line {
    /// Replies with `line` as a cell, which may be indented, or with just the text of `say TEXT`.
    pub fn act(&mut self, asked: &Asked, line: &str) {
        match line.strip_prefix("say ") {
            Some(text) => self.reply(asked, text, None, End::Finished),
            None => {
                let call = (format!("call_{}", asked.number), "ipython", json!({ "code": dedent(line).trim_end() }));
                self.reply(asked, "", Some(call), End::Finished);
            }
        }
    }
}

impl Model {
    /// A script is a cue and then lines for [`Line::act`]. The last user's message that has a cue starts its script.
    /// Past its end, the model repeats what it was last told.
    pub fn playing(scripts: &[&[&str]]) -> Self {
        Self::playing_unless(scripts, |_, _| false)
    }

    /// `intercept` tells whether it has answered.
    pub fn playing_unless(
        scripts: &[&[&str]],
        intercept: impl Fn(&Asked, &mut Line) -> bool + Send + Sync + 'static,
    ) -> Self {
        let scripts: Vec<Vec<_>> =
            scripts.iter().map(|script| script.iter().map(|line| line.to_string()).collect()).collect();
        Self::start(move |asked, line| {
            if intercept(asked, line) {
                return;
            }
            let said = asked.said();
            let due =
                said.iter().enumerate().rev().filter(|(_, (role, _))| role == "user").find_map(|(place, (_, text))| {
                    let script = scripts.iter().find(|script| text.contains(&script[0]))?;
                    Some(script.get(1 + said[place..].iter().filter(|(role, _)| role == "assistant").count()).cloned())
                });
            line.act(asked, &due.flatten().unwrap_or_else(|| format!("say {}", asked.last())));
        })
    }

    /// The requests whose first user's message has this.
    pub fn conversation(&self, opening: &str) -> Vec<Asked> {
        let is_it = |asked: &Asked| {
            let mut said = asked.said().into_iter().filter(|(_, text)| !text.starts_with("[coppice] Your harness"));
            said.next().is_some_and(|(_, text)| text.contains(opening))
        };
        self.requests().into_iter().filter(is_it).collect()
    }
}

impl Rig {
    /// Starts the session `main` without a message, with the words of `options` in which each `_` is the next of `texts`.
    #[track_caller]
    pub fn open_session(&self, model: &Model, options: &str, texts: &[&str]) {
        let name = if options.contains("--name") { "" } else { "--name main" };
        let which = if options.contains("--model ") { "" } else { "--model m" };
        self.try_with(&format!("agent -d {name} {which} --upstream {} {options}", model.url), texts).ok();
    }

    #[track_caller]
    pub fn try_tell(&self, session: &str, text: &str) -> Finished {
        self.try_arguments(&["agent", "-p", "--name", session, text])
    }

    /// Sends a session a message, and gives its last reply.
    #[track_caller]
    pub fn tell(&self, session: &str, text: &str) -> String {
        self.try_tell(session, text).ok()
    }

    #[track_caller]
    pub fn session(&self, name: &str) -> Value {
        self.json("sessions").into_iter().find(|session| session["name"] == name).unwrap_or_default()
    }

    /// The texts of a session's observations from one kind of sender.
    #[track_caller]
    pub fn observed(&self, session: &str, from: &str) -> Vec<String> {
        let lines = self.run(&format!("sessions export {session}"));
        let events = lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        events.filter(|event| event["from"] == from).map(|event| event["text"].as_str().unwrap().to_owned()).collect()
    }
}
