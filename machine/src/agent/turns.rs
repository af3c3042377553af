//! Follows a user's turns with an agent: when it rests at its prompt, and which request has the user's next words.
//!
//! Neither side tells that alone. Keys go to menus too, and the agent edits the line as it likes. A request has the agent's own
//! text under the user's role. So a prompt is a line that was entered, and that a request then has.

use std::sync::LazyLock;

use coppice_gateway::LatestTurn;
use coppice_trace::{Event, OsText};
use regex::Regex;
use serde::{Deserialize, Serialize};

use super::keyboard::Key;

/// An event keeps no more of a prompt. Its request has all.
const MAX_PROMPT_BYTES: usize = 16 << 10;
const MAX_LINES: usize = 64;
/// A shorter line could be in the agent's own text by chance.
const TELLING_BYTES: usize = 8;

/// What agents put around the user's words, such as `<system-reminder>`.
static OPENING_TAG: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"^<([\w-]+)[^>]*>").expect("it is valid"));

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Turns {
    /// The last step at which it rested.
    rested_at: Option<u64>,
    /// How many model requests it had made by then. None once a key may have changed what it waits for.
    calls_at_rest: Option<u64>,
    typing: Option<Line>,
    /// Those that no request has had yet, oldest first.
    entered: Vec<Line>,
    /// Its arguments and its piped input, until one has turned out to be its task.
    given: Vec<String>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Line {
    text: String,
    /// Whether a key may have changed it in a way that `text` doesn't show.
    is_edited: bool,
    /// The step at which the agent rested before its first key.
    typed_after: Option<u64>,
    /// Whether the agent was at work then, so that a later rest is nearer.
    is_early: bool,
    /// Whether a tool call had no result yet, so that this may be the answer to a question about that.
    is_during_call: bool,
}

/// What the gateway knows of the agent's work.
#[derive(Clone, Copy)]
pub struct Work {
    pub calls: u64,
    pub has_open_calls: bool,
}

fn cut(text: &str) -> String {
    text[..text.floor_char_boundary(MAX_PROMPT_BYTES)].to_owned()
}

fn squeezed(text: &str) -> String {
    Vec::from_iter(text.split_whitespace()).join(" ")
}

/// As whole words.
fn has_words(text: &str, words: &str) -> bool {
    !words.trim().is_empty() && format!(" {} ", squeezed(text)).contains(&format!(" {} ", squeezed(words)))
}

/// Without the elements that it starts with.
fn unwrapped(text: &str) -> &str {
    let mut rest = text.trim();
    while let Some((_, after)) = OPENING_TAG.captures(rest).and_then(|tag| rest.split_once(&format!("</{}>", &tag[1])))
    {
        rest = after.trim_start();
    }
    rest
}

impl Turns {
    pub fn new(program: &[OsText], input: &[u8]) -> Self {
        let arguments = program.iter().skip(1).map(ToString::to_string);
        let values = arguments.map(|word| {
            word.strip_prefix("--").and_then(|it| it.split_once('=')).map_or(word.clone(), |it| it.1.into())
        });
        let input = String::from_utf8_lossy(&input[..input.len().min(MAX_PROMPT_BYTES)]).into_owned();
        let given = values.chain([input]).map(|text| cut(text.trim())).filter(|text| !text.is_empty());
        Self { given: given.take(MAX_LINES).collect(), ..Self::default() }
    }

    /// Whether it has done something since it last rested.
    pub fn is_rest_due(&self, work: Work) -> bool {
        self.calls_at_rest != Some(work.calls)
    }

    /// Whether a step now would be the nearest to the user's next prompt.
    pub fn is_before_a_line(&self) -> bool {
        self.typing.as_ref().is_none_or(|line| line.is_early)
    }

    pub fn note_rest(&mut self, step: u64, work: Work) {
        (self.rested_at, self.calls_at_rest) = (Some(step), Some(work.calls));
        if let Some(line) = self.typing.as_mut().filter(|line| line.is_early) {
            (line.typed_after, line.is_early) = (Some(step), false);
        }
    }

    pub fn press(&mut self, key: Key, work: Work) {
        let (typed_after, is_early) = (self.rested_at, self.is_rest_due(work));
        let fresh = Line { typed_after, is_early, is_during_call: work.has_open_calls, ..Line::default() };
        let mut line = self.typing.take().unwrap_or(fresh);
        match key {
            Key::Text(c) => line.text.extend((line.text.len() < MAX_PROMPT_BYTES).then_some(c)),
            Key::Backspace => drop(line.text.pop()),
            Key::Other | Key::Suspend => line.is_edited = true,
            Key::Escape if line.text.len() > 1 => line.is_edited = true,
            Key::Escape | Key::Clear | Key::Enter => {
                // Clearing a line leaves the agent where it was. The others may close a menu.
                self.calls_at_rest = self.calls_at_rest.filter(|_| key == Key::Clear && !line.text.is_empty());
                self.entered.extend((key == Key::Enter).then_some(line));
                self.entered.drain(..self.entered.len().saturating_sub(MAX_LINES));
                return;
            }
        }
        self.typing = Some(line).filter(|line| !line.text.is_empty() || line.is_edited);
    }

    /// The events for the lines that start with `!`. Agents run those in a shell, and may ask no model.
    pub fn take_commands(&mut self) -> Vec<Event> {
        let commands = self.entered.extract_if(.., |line| line.text.starts_with('!') && line.text.len() > 1);
        commands.map(|line| Event::Prompt { text: line.text, typed_after: line.typed_after }).collect()
    }

    /// Whether [`Turns::prompt_in`] could find one.
    pub fn awaits_prompt(&self) -> bool {
        !self.entered.is_empty() || !self.given.is_empty() || self.typing.is_some()
    }

    /// The event for the user's prompt, if the request that is about to have its step is the first to have that.
    pub fn prompt_in(&mut self, turn: &LatestTurn) -> Option<Event> {
        // A question about a tool call takes a key without Enter.
        self.typing.take_if(|line| line.is_during_call && line.text.len() < 2 && turn.has_results);
        let words = Vec::from_iter(turn.texts.iter().map(|text| unwrapped(text)).filter(|text| !text.is_empty()));
        // Some agents take Alt-Enter for the end of a prompt, and others for a new line in it.
        let is_sent = |line: &mut Line| {
            !line.is_early && line.text.ends_with('\n') && words.iter().any(|words| has_words(words, &line.text))
        };
        self.entered.extend(self.typing.take_if(is_sent));
        let prompt = self.take_given(turn, &words).map(|text| (text, None)).or_else(|| self.take_entered(turn, &words));
        let (text, typed_after) = prompt?;
        (self.given, self.entered) = Default::default();
        Some(Event::Prompt { text: cut(&text), typed_after })
    }

    fn take_given(&mut self, turn: &LatestTurn, words: &[&str]) -> Option<String> {
        let is_task = |given: &&String| {
            let has_it = |text: &String| given.contains(char::is_whitespace) && has_words(text, given);
            words.contains(&given.as_str()) || turn.texts.iter().any(has_it)
        };
        let task = self.given.iter().filter(is_task).max_by_key(|given| given.len()).cloned();
        if turn.has_results || turn.follows_answer && turn.has_tools {
            self.given.clear();
        }
        task
    }

    fn take_entered(&mut self, turn: &LatestTurn, words: &[&str]) -> Option<(String, Option<u64>)> {
        let last = self.entered.last()?;
        let is_conversation = turn.has_tools || turn.follows_answer;
        let typed_in = |text: &str| last.text.split_whitespace().filter(|word| text.contains(word)).count();
        // A request for a title has the user's words in an element, and the agent's own after that.
        let is_about_them = |words: &&str| turn.texts.iter().any(|all| typed_in(all) > 2 * typed_in(words));
        if last.is_edited && words.last().is_some_and(is_about_them) {
            return None;
        }
        let is_there = |line: &Line| {
            // A backslash before Enter continues a line.
            let text = line.text.trim_end_matches('\\');
            words.iter().any(|words| has_words(words, text))
                || text.len() >= TELLING_BYTES
                    && !(line.is_edited && is_conversation)
                    && turn.texts.iter().any(|all| squeezed(all).contains(&squeezed(text)))
        };
        let count = self.entered.iter().rev().take_while(|line| is_there(line)).count();
        if let Some(first) = self.entered.get(self.entered.len() - count) {
            let lines =
                self.entered[self.entered.len() - count..].iter().map(|line| line.text.trim_end_matches('\\').trim());
            return Some((Vec::from_iter(lines).join("\n"), first.typed_after));
        }
        let is_a_line = !last.text.trim().is_empty() || last.is_edited && !last.is_during_call;
        // The model gets what a command stands for.
        let text = words.last().map(|words| if last.text.starts_with('/') { last.text.trim() } else { words });
        let prompt = text.filter(|_| is_a_line && is_conversation).map(|text| (text.to_owned(), last.typed_after));
        if is_conversation && last.text.len() < TELLING_BYTES {
            self.entered.pop();
        }
        prompt
    }
}

#[cfg(test)]
mod tests {
    use super::super::keyboard::Keyboard;
    use super::*;

    const IDLE: Work = Work { calls: 0, has_open_calls: false };

    fn enter(turns: &mut Turns, step: u64, work: Work, keys: &str) {
        turns.note_rest(step, work);
        Keyboard::default().keys_in(keys.as_bytes()).into_iter().for_each(|key| turns.press(key, work));
    }

    fn ask(turns: &mut Turns, has_tools: bool, texts: &[&str]) -> Option<(String, Option<u64>)> {
        let texts = texts.iter().map(ToString::to_string).collect();
        match turns.prompt_in(&LatestTurn { texts, has_tools, follows_answer: false, has_results: false })? {
            Event::Prompt { text, typed_after } => Some((text, typed_after)),
            _ => None,
        }
    }

    #[test]
    fn a_prompt_is_the_users_words_and_not_a_menus_keys_or_the_agents_own_text() {
        let mut turns = Turns::new(&["agent".into(), "quota".into()][..1], b"");
        enter(&mut turns, 1, IDLE, "\x1b[B\r");
        assert_eq!(ask(&mut turns, false, &["quota"]), None);
        enter(&mut turns, 2, IDLE, "/model\r");
        enter(&mut turns, 3, IDLE, "fix itt\x7f\\\r");
        enter(&mut turns, 4, IDLE, "now\r");
        assert_eq!(ask(&mut turns, true, &["<note>now</note>", "fix it\nnow"]), Some(("fix it\nnow".into(), Some(3))));
        assert_eq!(ask(&mut turns, true, &["Suggest what follows: fix it now"]), None);
        enter(&mut turns, 7, Work { has_open_calls: true, ..IDLE }, "\x1b[B\r");
        assert_eq!(ask(&mut turns, true, &["A sub-agent's task"]), None);
    }

    #[test]
    fn a_line_that_the_agent_has_edited_is_read_from_the_request() {
        let mut turns = Turns::default();
        enter(&mut turns, 5, IDLE, "\x1b[A\r");
        assert_eq!(ask(&mut turns, false, &["Make a title for: fix it"]), None);
        assert_eq!(ask(&mut turns, true, &["<note>x</note>\nfix it"]), Some(("fix it".into(), Some(5))));

        enter(&mut turns, 6, IDLE, "read the notes in @READ\t\r");
        let meant = "read the notes in @README";
        assert_eq!(ask(&mut turns, true, &[&format!("<session>{meant}</session> Write the title.")]), None);
        assert_eq!(ask(&mut turns, true, &[meant]), Some((meant.into(), Some(6))));
    }

    #[test]
    fn alt_enter_ends_a_prompt_if_a_request_then_has_it() {
        let mut turns = Turns::default();
        ["fix it", "\x1b\r"].iter().for_each(|keys| enter(&mut turns, 1, IDLE, keys));
        assert_eq!(ask(&mut turns, false, &["quota"]), None);
        assert_eq!(ask(&mut turns, true, &["Solve this: fix it\n\nGo."]), Some(("fix it".into(), Some(1))));
    }

    #[test]
    fn a_task_among_the_arguments_is_the_first_prompt() {
        let mut turns = Turns::new(&["agent", "exec", "--task=fix the test"].map(Into::into), b"");
        assert_eq!(ask(&mut turns, true, &["Use exec. Task: fix the test\nGo."]), Some(("fix the test".into(), None)));
        assert_eq!(ask(&mut turns, true, &["Use exec. Task: fix the test\nGo."]), None);
    }
}
