//! The terminal UI. It only shows sessions and passes keys on, so closing it changes nothing.

mod chat;
mod keys;
mod screen;

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};

use anyhow::Result;
use chat::Chat;
use coppice_agents::{Follow, ListSessions, Session, SessionNews, ShowTree, TreeNode};
use coppice_runtime::{Client, Error};
use ratatui::crossterm::event::{self, DisableBracketedPaste, EnableBracketedPaste};
use ratatui::crossterm::execute;
use ratatui::style::Style;
use ratatui::widgets::ListState;
use ratatui_textarea::{TextArea, WrapMode};

use super::slash::{Request, Said};
use crate::arguments::Format;

const FRAME: Duration = Duration::from_millis(30);
const LIST_REFRESH: Duration = Duration::from_millis(500);

enum Arrival {
    /// With the number of the follower that it comes from.
    News(u64, SessionNews),
    /// That follower has ended.
    Lost(u64, Error),
    Said(Said),
    /// With what the user had typed.
    Failed(Error, String),
    Sessions(Vec<Session>),
    Tree(Vec<TreeNode>),
}

enum View {
    Chat,
    Agents(Vec<Session>),
    Tree(Vec<TreeNode>),
}

type Job = Box<dyn FnOnce(&Client) -> Arrival + Send>;

struct App {
    client: Client,
    name: String,
    /// None until the daemon has told, and after it has gone.
    session: Option<Session>,
    chat: Chat,
    input: TextArea<'static>,
    view: View,
    selected: ListState,
    /// The follower's number, and what ends it.
    follower: (u64, Arc<AtomicBool>),
    arrivals: Sender<Arrival>,
    /// Calls of the daemon, which another thread makes in order.
    errands: Sender<Job>,
    is_over: bool,
}

impl App {
    fn follow(&mut self, name: String) {
        self.follower.1.store(true, Ordering::Relaxed);
        self.follower = (self.follower.0 + 1, Arc::default());
        let ((number, is_over), arrivals) = (self.follower.clone(), self.arrivals.clone());
        let (client, request) = (self.client.clone(), Follow::new(&name));
        let client = client.hanging_up_when(move || is_over.load(Ordering::Relaxed));
        (self.name, self.session, self.chat, self.view) = (name, None, Chat::default(), View::Chat);
        std::thread::spawn(move || {
            let ended = request.call(&client, |news| {
                arrivals.send(Arrival::News(number, news)).map_err(|_| io::ErrorKind::BrokenPipe.into())
            });
            ended.err().map(|error| arrivals.send(Arrival::Lost(number, error)))
        });
    }

    fn send_out(&self, typed: String, errand: impl FnOnce(&Client) -> Result<Arrival> + Send + 'static) {
        let _ = self
            .errands
            .send(Box::new(|client| errand(client).unwrap_or_else(|error| Arrival::Failed(error.into(), typed))));
    }

    fn list_sessions(&self) {
        self.send_out(String::new(), |client| Ok(Arrival::Sessions(client.call(&ListSessions::new())?)));
    }

    fn request(&mut self, request: Request, typed: String) {
        let name = self.name.clone();
        match request {
            Request::Quit => self.is_over = true,
            Request::Agents => {
                (self.view, self.selected) = (View::Agents(Vec::new()), ListState::default());
                self.list_sessions();
            }
            Request::Tree => self.send_out(typed, |client| Ok(Arrival::Tree(client.call(&ShowTree::new(name))?))),
            _ => self.send_out(typed, move |client| {
                Ok(Arrival::Said(request.perform(client, &name, Format { json: false })?))
            }),
        }
    }

    fn take(&mut self, arrival: Arrival) {
        match arrival {
            Arrival::News(number, _) | Arrival::Lost(number, _) if number != self.follower.0 => {}
            Arrival::News(_, SessionNews::State { session, .. }) => self.session = Some(*session),
            Arrival::News(_, news) => self.chat.take(news),
            Arrival::Lost(_, error) => {
                self.session = None;
                self.follower.1.store(true, Ordering::Relaxed);
                self.chat.remark(format!("error: {error}; a message or /resume goes on"));
            }
            Arrival::Said(Said { text, warnings, session }) => {
                let is_lost = self.follower.1.load(Ordering::Relaxed);
                session.or(is_lost.then(|| self.name.clone())).into_iter().for_each(|name| self.follow(name));
                self.chat
                    .remark(warnings.iter().map(|warning| format!("warning: {warning}\n")).chain([text]).collect());
            }
            Arrival::Failed(error, typed) => {
                self.chat.remark(format!(
                    "error: {error}{}",
                    error.hint.as_ref().map(|hint| format!("\nhint: {hint}")).unwrap_or_default()
                ));
                self.view = View::Chat;
                if self.input.is_empty() {
                    self.input.insert_str(typed);
                }
            }
            Arrival::Sessions(newer) => {
                let View::Agents(sessions) = &mut self.view else { return };
                let chosen = self
                    .selected
                    .selected()
                    .and_then(|row| sessions.get(row))
                    .map_or(&self.name, |session| &session.name);
                self.selected.select(newer.iter().position(|session| session.name == *chosen).or(Some(0)));
                *sessions = newer;
            }
            Arrival::Tree(nodes) => {
                self.selected = ListState::default().with_selected(nodes.iter().rposition(|node| node.is_own));
                self.view = View::Tree(nodes);
            }
        }
    }
}

pub fn run(client: &Client, name: &str, first: Option<Request>) -> Result<u8> {
    let ((arrivals, arrived), (errands, due)) = (mpsc::channel(), mpsc::channel::<Job>());
    let (own, replies) = (client.clone(), arrivals.clone());
    let runner = std::thread::spawn(move || due.into_iter().for_each(|errand| _ = replies.send(errand(&own))));
    let mut input = TextArea::default();
    input.set_cursor_line_style(Style::new());
    input.set_max_histories(0);
    input.set_wrap_mode(WrapMode::Glyph);
    let (session, chat, selected, follower, is_over) = Default::default();
    let (client, name) = (client.clone(), name.to_owned());
    let mut app =
        App { client, name, session, chat, input, view: View::Chat, selected, follower, arrivals, errands, is_over };
    app.follow(app.name.clone());
    first.into_iter().for_each(|request| app.request(request, String::new()));
    let mut terminal = ratatui::try_init()?;
    let mut show = || {
        execute!(io::stdout(), EnableBracketedPaste)?;
        let (mut is_stale, mut listed) = (true, Instant::now());
        while !app.is_over {
            if std::mem::take(&mut is_stale) {
                terminal.draw(|frame| app.draw(frame))?;
            }
            let mut timeout = FRAME;
            while !app.is_over && event::poll(std::mem::take(&mut timeout))? {
                app.react(event::read()?);
                is_stale = true;
            }
            is_stale |= arrived.try_iter().map(|arrival| app.take(arrival)).count() > 0;
            if matches!(app.view, View::Agents(_)) && listed.elapsed() > LIST_REFRESH {
                listed = Instant::now();
                app.list_sessions();
            }
        }
        io::Result::Ok(())
    };
    let shown = show();
    let _ = execute!(io::stdout(), DisableBracketedPaste);
    ratatui::restore();
    // What was typed last must still get there.
    drop(app.errands);
    let _ = runner.join();
    shown?;
    println!("Left {0}; `coppice attach {0}` returns to it", app.name);
    Ok(0)
}
