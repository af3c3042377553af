//! A model's server, asked directly and not through a branch's gateway.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use coppice_protocols::ask::{Answer, Asker, Failure, FailureKind, Next, Prompt, Request, Turn};
use coppice_protocols::reply::{Complaint, end_of_events, values_in};
use coppice_protocols::upstream::Upstreams;
use coppice_protocols::{ModelClient, Outgoing, Vendor, codec};
use coppice_runtime::model::{Protocol, Sampled, Usage};
use coppice_runtime::{Client, Error, ErrorKind};
use reqwest::Method;
use serde_json::{Value, json};
use tokio::time::timeout;

use crate::common::calls::pause;

const READ_TIMEOUT: Duration = Duration::from_secs(600);

pub enum Progress<'a> {
    Asking,
    Wrote(&'a str),
    /// Why it will ask again.
    Waiting(String),
    /// The tokens of an answer that was of no use.
    Wasted(Usage),
}

/// The conversation has outgrown the model.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct Overflow(Error);

/// The upstreams of a job or a session.
pub struct Server {
    pub upstreams: Upstreams,
    /// Added to each request.
    pub headers: BTreeMap<String, String>,
}

impl Server {
    pub fn new(upstream: Option<&str>) -> Result<Self, Error> {
        let upstreams = Upstreams::parse(upstream).map_err(|error| Error::invalid(error.to_string()))?;
        Ok(Self { upstreams, headers: BTreeMap::new() })
    }

    fn outgoing(
        &self,
        vendor: Vendor,
        target: &str,
        headers: &[(&'static str, &str)],
        body: String,
    ) -> Result<Outgoing> {
        let own = self.headers.iter().map(|(name, value)| (&**name, &**value));
        let headers = own.chain(headers.iter().copied()).chain([("content-type", "application/json")]);
        let headers = headers.map(|(name, value)| Ok((name.parse()?, value.parse()?))).collect::<Result<_>>()?;
        let destination = self.upstreams.route(Some(vendor), target, false)?;
        Ok(Outgoing { destination, method: Method::POST, headers, body: body.into(), is_step: false })
    }

    fn step(&self, Request { endpoint, body }: Request) -> Result<Outgoing> {
        let codec = codec(endpoint.protocol);
        Ok(Outgoing { is_step: true, ..self.outgoing(codec.vendor(), &endpoint.target(), codec.headers(), body)? })
    }

    /// Gives `on_bytes` the body as it comes. It gives up when the client hangs up.
    fn fetch(&self, client: &Client, outgoing: Outgoing, mut on_bytes: impl FnMut(&[u8])) -> Result<Answer> {
        let (models, keys) = (ModelClient::shared()?, self.upstreams.keys_among(client.keys()));
        let server = outgoing.destination.to_string();
        let fetching = async {
            let silence = || format!("no answer from {server}");
            let mut response = timeout(READ_TIMEOUT, models.send(outgoing, &keys)).await.with_context(silence)??;
            let mut body = Vec::new();
            while timeout(READ_TIMEOUT, response.advance()).await.with_context(silence)?.with_context(silence)? {
                let arrived = response.take();
                on_bytes(&arrived);
                body.extend(arrived);
            }
            let (status, headers) = (response.head.status().as_u16(), response.headers().collect());
            let rest = response.finish();
            on_bytes(&rest);
            body.extend(rest);
            Ok(Answer { status, headers, body: String::from_utf8_lossy(&body).into_owned() })
        };
        models.tasks.block_on(async {
            tokio::select! {
                answer = fetching => answer,
                () = client.until_cancelled() => bail!("it was interrupted"),
            }
        })
    }

    /// Sends a request once.
    pub fn send(&self, client: &Client, request: Request) -> Result<Answer> {
        self.fetch(client, self.step(request)?, |_| {})
    }

    /// Asks for the model's next turn, and tries again after whatever may pass. The error's kind is `Failed` if the cause
    /// still may.
    pub fn ask(&self, client: &Client, asker: &mut Asker, prompt: &Prompt, show: &dyn Fn(Progress)) -> Result<Turn> {
        self.ask_for(client, asker, prompt, show).map(|(turn, _)| turn)
    }

    /// The same as [`Server::ask`], with the turn's tokens as far as the server gives them.
    pub fn sample(
        &self,
        client: &Client,
        asker: &mut Asker,
        prompt: &Prompt,
        show: &dyn Fn(Progress),
    ) -> Result<(Turn, Sampled)> {
        let (turn, answer) = self.ask_for(client, asker, prompt, show)?;
        let mut sampled = Sampled::default();
        if turn.protocol == Protocol::Chat {
            sampled = coppice_protocols::sampled(answer.body.as_bytes());
            if sampled.prompt_ids.is_empty() {
                self.add_prompt_ids(client, &mut sampled, &asker.request(prompt).body, &answer.headers)?;
            }
        }
        Ok((turn, sampled))
    }

    /// llama-server doesn't send a prompt's ids, but gives what its own template and tokenizer make of the same request.
    /// `headers` are those of its response.
    pub fn add_prompt_ids(
        &self,
        client: &Client,
        sampled: &mut Sampled,
        request: &str,
        headers: &[(String, String)],
    ) -> Result<()> {
        let is_llama = headers.iter().any(|(name, value)| name == "server" && value == "llama.cpp");
        if !is_llama || sampled.completion_ids.is_empty() {
            return Ok(());
        }
        let ask = || {
            let text = self.post(client, "/apply-template", request.to_owned())?["prompt"].take();
            let model = serde_json::from_str::<Value>(request).unwrap_or_default()["model"].take();
            let body = json!({ "model": model, "content": text, "add_special": true, "parse_special": true });
            serde_json::from_value(self.post(client, "/tokenize", body.to_string())?["tokens"].take())
                .context("llama-server gave no tokens")
        };
        match ask() {
            // The server rejects this conversation. That costs the turn its tokens, and never the run its reward.
            Err(error) if error.downcast_ref().is_some_and(|it: &Error| it.kind == ErrorKind::Conflict) => {}
            ids => sampled.prompt_ids = Option::unwrap_or_default(ids?),
        }
        Ok(())
    }

    fn ask_for(
        &self,
        client: &Client,
        asker: &mut Asker,
        prompt: &Prompt,
        show: &dyn Fn(Progress),
    ) -> Result<(Turn, Answer)> {
        loop {
            show(Progress::Asking);
            let (request, mut unread) = (asker.request(prompt), Vec::new());
            let (codec, outgoing) = (codec(request.endpoint.protocol), self.step(request)?);
            let server = outgoing.destination.to_string();
            let fetched = self.fetch(client, outgoing, |bytes| {
                unread.extend(bytes);
                let end = if bytes.contains(&b'\n') { end_of_events(&unread) } else { 0 };
                let events = values_in(unread.drain(..end).as_slice());
                events.iter().for_each(|event| show(Progress::Wrote(&codec.text_of_event(event))));
            });
            let answer = match fetched.map_err(Error::from) {
                Err(error) if error.kind != ErrorKind::Failed || client.is_cancelled() => bail!(error),
                answer => answer.map_err(|error| error.message),
            };
            let (next, wasted) = asker.take(&server, answer.clone());
            wasted.into_iter().for_each(|usage| show(Progress::Wasted(usage)));
            match next {
                Next::Done(turn) => return Ok((turn, answer.map_err(anyhow::Error::msg)?)),
                Next::Again { pause: time, why } => {
                    show(Progress::Waiting(why));
                    pause(client, time)?;
                }
                Next::Failed(Failure { kind, message }) => match kind {
                    FailureKind::Overflow => bail!(Overflow(Error::new(ErrorKind::Conflict, message))),
                    FailureKind::Refused | FailureKind::Rejected => bail!(Error::new(ErrorKind::Conflict, message)),
                    FailureKind::Passing => bail!(Error::new(ErrorKind::Failed, message)),
                },
            }
        }
    }

    /// Posts to one of llama-server's own routes. The error's kind is `Failed` if the cause may pass.
    fn post(&self, client: &Client, path: &str, body: String) -> Result<Value> {
        let outgoing = self.outgoing(Vendor::OpenAi, path, &[], body)?;
        let server = outgoing.destination.to_string();
        let Answer { status, body, .. } = self.fetch(client, outgoing, |_| {})?;
        if let Some(complaint) = Complaint::of(status, body.as_bytes()) {
            let kind = if complaint.may_pass() { ErrorKind::Failed } else { ErrorKind::Conflict };
            bail!(Error::new(kind, format!("{server} answered with status {status}: {}", complaint.words)));
        }
        serde_json::from_str(&body).with_context(|| format!("{server} answered with no JSON"))
    }
}
