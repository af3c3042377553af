//! What a gate or a budget lets through. Under either, a response reaches the agent only once it has been read, or is
//! known to have no model output. Every other is replaced by an error that says why.

use coppice_protocols::layout::Layout;
use coppice_protocols::reply::{self, Exact};
use coppice_trace::Decision;
use coppice_trace::effect::{Reversibility, Verdict};
use coppice_trace::model::Ending;

use crate::answer::{Answer, Progress};
use crate::exchange::Exchange;
use crate::gateway::Gateway;
use crate::http::{Refusal, ResponseHead};
use crate::request::Request;
use crate::route::Purpose;
use crate::supervision::Held;

/// A status after which clients try again.
const MAY_PASS: u16 = 502;
/// A status after which they don't.
pub const WILL_RECUR: u16 = 400;

/// What needs a run's responses to be read.
#[derive(Clone, Copy, PartialEq)]
pub enum Guard {
    /// A gate or a handler of tool calls.
    Gate,
    /// A limit on steps or tokens. A limit on time needs no response to be read.
    Budget,
}

/// How much of a response the agent may have.
#[derive(Clone, PartialEq)]
pub enum Clearance {
    /// Nothing, until it is clear that the server has taken the agent's login.
    IfAuthorized,
    /// Nothing, until it is clear that the server hasn't rejected a setting which it spells otherwise.
    IfNotRejected,
    /// Nothing, until the response begins.
    Unknown,
    /// Nothing, until it has ended and is read.
    Held(Guard),
    /// The events of a stream that have been checked, out of the bytes that have been seen.
    Piecemeal {
        checked: usize,
        seen: usize,
    },
    BeingDecided,
    /// All of it. With the marks of its calls, if they were decided.
    Given(Vec<Reversibility>),
}

impl Guard {
    pub fn of(is_gated: bool, has_budget: bool) -> Option<Self> {
        is_gated.then_some(Self::Gate).or(has_budget.then_some(Self::Budget))
    }

    pub fn refusal(self, status: u16, cause: &str) -> Refusal {
        let guard = if self == Self::Gate { "gate" } else { "budget" };
        Refusal(status, format!("this run has a {guard}, which lets through only what it can read, and {cause}"))
    }

    fn refusal_of_response(self, head: &ResponseHead, cause: &str) -> Refusal {
        let status = if head.status >= 400 { head.status } else { WILL_RECUR };
        self.refusal(status, &format!("the server's response is unreadable: {cause}"))
    }
}

/// Why no response to a request could be read, if that is so. `body` is as it would be sent.
pub fn fault_of_request(request: &Request, body: &[u8], is_step: bool) -> Option<String> {
    let is_in_background = || {
        let sent = request.endpoint.as_ref().map(|to| Layout::of(to, body));
        sent.is_some_and(|sent| sent.codec().is_in_background(&sent))
    };
    match request.route.purpose {
        Purpose::Metadata | Purpose::Scores => None,
        Purpose::Step(_) if is_step => {
            is_in_background().then(|| "this request asks for a response in the background".to_owned())
        }
        _ => Some("this is no request of Chat Completions, Responses, Messages or generateContent".to_owned()),
    }
}

/// Checks the events that have come whole since the last time.
fn check_events(progress: &Progress, checked: usize, seen: usize) -> Result<Clearance, String> {
    let body = &progress.body;
    let from = seen.saturating_sub("\n\r".len()).max(checked);
    let end = match reply::end_of_events(&body[from..]) {
        _ if progress.ending == Some(Ending::Complete) => body.len(),
        end if end == 0 || reply::is_json(body) => checked,
        end => from + end,
    };
    reply::check_syntax(&body[checked..end])?;
    Ok(match progress.ending {
        Some(_) => Clearance::Given(Vec::new()),
        None => Clearance::Piecemeal { checked: end, seen: body.len() },
    })
}

/// Reads a response that has ended. Returns it as read if that is for a gate.
fn examine(
    guard: Guard,
    request: &Request,
    head: &ResponseHead,
    progress: &Progress,
) -> Result<Option<Exact>, Refusal> {
    let (body, refusal) = (&progress.body, |cause: String| guard.refusal_of_response(head, &cause));
    let read = match request.protocol().filter(|_| head.status < 300) {
        None => reply::check_has_no_output(body).map(|()| None),
        Some(_) if guard == Guard::Budget => reply::check_syntax(body).map(|()| None),
        Some(protocol) => reply::read_exactly(protocol, body).map(Some),
    };
    let cut = |cause: &str| guard.refusal(MAY_PASS, &format!("the server's response was cut short: {cause}"));
    let has_faults = |exact: &Exact| exact.calls.iter().any(|call| call.fault.is_some());
    match (read, &progress.ending) {
        (Ok(Some(exact)), _) if exact.is_whole => Ok(Some(exact)),
        (_, Some(Ending::Failed { cause })) => Err(cut(cause)),
        (Ok(Some(exact)), _) if has_faults(&exact) => Err(cut("it ends within a call")),
        (read, _) => read.map_err(refusal),
    }
}

/// The response with another body.
fn rewritten(progress: &Progress, body: String) -> Progress {
    let mut head = progress.head.clone();
    let lengths = head.iter_mut().flat_map(|head| &mut head.headers).filter(|(name, _)| name == "content-length");
    lengths.for_each(|(_, length)| *length = body.len().to_string());
    Progress { head, body: body.into(), ending: progress.ending.clone(), ..*progress }
}

/// Moves an exchange's clearance on as far as its response has come. Returns the response once its calls are due.
fn screen(exchange: &mut Exchange, guard: impl Fn() -> Option<Guard>) -> Result<Option<Held>, Refusal> {
    let Exchange { request, call, awaits_step: false, asking: Some(asking), delivered, .. } = exchange else {
        return Ok(None);
    };
    let answer = asking.answer.clone();
    let progress = answer.progress();
    let Some(head) = &progress.head else { return Ok(None) };
    if asking.clearance == Clearance::Unknown {
        let Some(guard) = guard() else {
            asking.clearance = Clearance::Given(Vec::new());
            return Ok(None);
        };
        // The guard may be newer than the request.
        if let Some(fault) = fault_of_request(request, b"", call.is_some()) {
            return Err(guard.refusal(WILL_RECUR, &fault));
        }
        head.check_encoding().map_err(|cause| guard.refusal_of_response(head, &cause))?;
        let may_stream = guard == Guard::Budget && call.is_some() && head.status < 300 && head.length().is_none();
        asking.clearance =
            if may_stream { Clearance::Piecemeal { checked: 0, seen: 0 } } else { Clearance::Held(guard) };
    }
    match asking.clearance {
        Clearance::Piecemeal { checked, seen } => {
            let refusal = |cause: String| Guard::Budget.refusal_of_response(head, &cause);
            asking.clearance = check_events(&progress, checked, seen).map_err(refusal)?;
        }
        Clearance::Held(guard) if progress.ending.is_some() => {
            let Some(Exact { calls, rewritten: body, .. }) = examine(guard, request, head, &progress)? else {
                asking.clearance = Clearance::Given(Vec::new());
                return Ok(None);
            };
            if let Some(body) = body {
                if delivered.is_some() {
                    return Err(guard.refusal_of_response(head, "clients could read its calls in different ways"));
                }
                asking.answer = Answer::new(None, rewritten(&progress, body));
            }
            asking.clearance = if calls.is_empty() { Clearance::Given(Vec::new()) } else { Clearance::BeingDecided };
            return Ok((!calls.is_empty()).then(|| Held { answer: asking.answer.clone(), calls }));
        }
        _ => {}
    }
    Ok(None)
}

impl Gateway {
    /// Clears or refuses what has come of each response, and notes those whose calls are to be decided.
    pub(crate) fn screen(&mut self, is_gated: impl Fn() -> bool) {
        let has_budget = self.steering.allowance.counts_calls();
        for index in 0..self.connections.len() {
            let Some(exchange) = &mut self.connections[index].exchange else { continue };
            match screen(exchange, || Guard::of(is_gated(), has_budget)) {
                Ok(None) => {}
                Ok(Some(held)) if held.calls.iter().all(|call| call.fault.is_none()) => self.held.push(held),
                Ok(Some(held)) => {
                    let decide = |fault: &Option<String>| match fault {
                        Some(fault) => Decision::refusal("policy", fault.clone()),
                        None => Decision { by: String::new(), verdict: Verdict::ALLOW },
                    };
                    self.settle(&held, held.calls.iter().map(|call| decide(&call.fault)).collect());
                }
                Err(refusal) => {
                    let withheld = exchange.refuse_response(&refusal, &mut self.warnings);
                    withheld.into_iter().for_each(|entry| self.note(entry));
                }
            }
        }
    }
}
