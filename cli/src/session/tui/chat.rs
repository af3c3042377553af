//! A conversation as lines. Only those in view are made, so a long one costs no more than a short one.

use std::collections::HashSet;

use coppice_agents::{Entry, SessionNews};
use coppice_runtime::Event;
use coppice_runtime::session::{Observation, Sender, StateUpdate};
use ratatui::layout::Rect;
use ratatui::style::Style;
use ratatui::text::Line;

use crate::render::{arguments_of, printable, sessions};

/// How many lines of a running cell's output are shown while it is folded.
const DRAFT_LINES: usize = 5;

/// The index of a reply among the entries, and of a cell among its calls.
type Place = (usize, usize);

#[derive(Default)]
pub struct Chat {
    entries: Vec<Entry>,
    draft: String,
    /// What commands have answered, each with the number of entries before it.
    remarks: Vec<(usize, String)>,
    is_all_open: bool,
    /// The cells that aren't as all the others.
    toggled: HashSet<Place>,
    selected: Option<Place>,
    /// The selected cell is yet to be brought into view.
    is_seeking: bool,
    /// Lines from the end.
    scrolled: usize,
    page: usize,
}

/// What a branch wrote mustn't act on the terminal.
fn wrapped(text: &str, [first, rest]: [&str; 2], width: usize, style: Style) -> Vec<Line<'static>> {
    let text = printable(&anstream::adapter::strip_str(&text.replace('\r', "")).to_string()).replace('\t', "    ");
    let options = textwrap::Options::new(width).initial_indent(first).subsequent_indent(rest);
    textwrap::wrap(text.trim_end(), options).into_iter().map(|line| Line::styled(line.into_owned(), style)).collect()
}

impl Chat {
    pub fn take(&mut self, news: SessionNews) {
        match news {
            SessionNews::Entries { from, entries, .. } => {
                self.entries.splice(from.min(self.entries.len()).., entries);
                let count = self.entries.len();
                self.remarks.iter_mut().for_each(|(place, _)| *place = count.min(*place));
                self.selected.take_if(|(entry, _)| *entry >= count);
            }
            SessionNews::Draft { text, .. } => self.draft = text,
            _ => {}
        }
    }

    pub fn remark(&mut self, text: String) {
        self.remarks.extend((!text.is_empty()).then_some((usize::MAX, text)));
        // Before any entry has come, it goes after those that are about to.
        let count = if self.entries.is_empty() { usize::MAX } else { self.entries.len() };
        self.remarks.iter_mut().for_each(|(place, _)| *place = count.min(*place));
    }

    pub fn return_to_end(&mut self) {
        (self.selected, self.scrolled) = (None, 0);
    }

    pub fn scroll(&mut self, is_up: bool) {
        self.scrolled = if is_up { self.scrolled + self.page } else { self.scrolled.saturating_sub(self.page) };
    }

    pub fn select(&mut self, is_up: bool) {
        let mut cells = self.entries.iter().enumerate().flat_map(|(index, entry)| {
            let count = if let Event::Action(action) = &entry.event { action.tool_calls.len() } else { 0 };
            (0..count).map(move |call| (index, call))
        });
        match (is_up, self.selected) {
            (true, now) => self.selected = cells.rfind(|cell| now.is_none_or(|now| *cell < now)).or(now),
            (false, now) => self.selected = cells.find(|cell| now.is_some_and(|now| *cell > now)),
        }
        self.is_seeking = self.selected.is_some();
        self.scrolled *= usize::from(self.is_seeking);
    }

    /// Folds or unfolds the selected cell, or else all cells.
    pub fn fold(&mut self) {
        match self.selected {
            Some(cell) => self.is_seeking = self.toggled.remove(&cell) || self.toggled.insert(cell),
            None => (self.is_all_open, self.toggled) = (!self.is_all_open, HashSet::new()),
        }
    }

    fn results(&self, index: usize) -> impl Iterator<Item = (u64, &Observation)> {
        let later = self.entries[index + 1..].iter().take_while(|entry| !matches!(entry.event, Event::Action(_)));
        later.filter_map(|entry| match &entry.event {
            Event::Observation(told) if told.from == Sender::Cell => Some((entry.step, told)),
            _ => None,
        })
    }

    fn cell(&self, place: Place, code: &str, width: usize, is_running: bool) -> Vec<Line<'static>> {
        let (result, is_open) = (self.results(place.0).nth(place.1), self.is_all_open != self.toggled.contains(&place));
        let is_live = is_running && self.results(place.0).count() == place.1;
        let output = result.map_or(if is_live { &self.draft } else { "" }, |(_, told)| &told.text);
        let (sign, style) = match result {
            Some((_, told)) if told.is_error => ("✗", Style::new().red()),
            Some(_) => ("✓", Style::new().blue()),
            None => ("…", Style::new().yellow()),
        };
        let step = result.map_or(self.entries[place.0].step, |(step, _)| step);
        let first = if is_open { "" } else { code.trim().lines().next().unwrap_or_default() };
        let heading = format!(
            "{} @{step} {sign} {} in, {} out  {first}",
            if is_open { "▾" } else { "▸" },
            code.trim().lines().count(),
            output.lines().count()
        );
        let mut lines =
            wrapped(&heading, [""; 2], usize::MAX, if self.selected == Some(place) { style.reversed() } else { style });
        if is_open {
            lines.extend(wrapped(code.trim_matches('\n'), ["  │ "; 2], width, Style::new()));
        }
        if !output.is_empty() && (is_open || is_live) {
            let shown = wrapped(output, ["    "; 2], width, Style::new().dim());
            lines.extend_from_slice(&shown[if is_open { 0 } else { shown.len().saturating_sub(DRAFT_LINES) }..]);
        }
        lines
    }

    /// An entry's blocks of lines, each with the cell that it is.
    fn blocks(&self, index: usize, width: usize, is_running: bool) -> Vec<(Option<Place>, Vec<Line<'static>>)> {
        let aside = |text: &str, style| wrapped(text, ["· ", "  "], width, style);
        let lines = match &self.entries[index].event {
            Event::Action(action) => {
                let said = (!action.text.trim().is_empty())
                    .then(|| (None, wrapped(action.text.trim(), [""; 2], width, Style::new())));
                let cells = action.tool_calls.iter().enumerate().map(|(call, cell)| {
                    (Some((index, call)), self.cell((index, call), &arguments_of(cell), width, is_running))
                });
                return said.into_iter().chain(cells).collect();
            }
            Event::Observation(told) => match told.from {
                Sender::User => {
                    [vec![Line::default()], wrapped(&told.text, ["> ", "  "], width, Style::new().bold())].concat()
                }
                Sender::Agent => aside(&told.text, Style::new().magenta()),
                Sender::Cell => Vec::new(),
                _ if self.is_all_open => aside(&told.text, Style::new().dim()),
                _ => aside(told.text.lines().next().unwrap_or_default(), Style::new().dim()),
            },
            Event::StateUpdate(StateUpdate::Started { .. }) => Vec::new(),
            event => sessions::describe(event, str::to_owned)
                .map(|text| aside(&text, Style::new().green()))
                .unwrap_or_default(),
        };
        vec![(None, lines)]
    }

    pub fn lines(&mut self, area: Rect, is_running: bool) -> Vec<Line<'static>> {
        let (width, height, count) = (usize::from(area.width), usize::from(area.height), self.entries.len());
        let last = self.entries.iter().rposition(|entry| matches!(entry.event, Event::Action(_)));
        let is_in_cell = last.is_some_and(|last| matches!(&self.entries[last].event, Event::Action(action) if self.results(last).count() < action.tool_calls.len()));
        // Last line first.
        let mut lines = Vec::new();
        if is_running && !is_in_cell && !self.draft.is_empty() {
            lines.extend(wrapped(&self.draft, [""; 2], width, Style::new()).into_iter().rev());
        }
        for before in (0..=count).rev() {
            for (_, text) in self.remarks.iter().rev().filter(|(place, _)| count.min(*place) == before) {
                lines.extend(wrapped(text, [""; 2], width, Style::new().yellow()).into_iter().rev());
            }
            if before == 0 || !self.is_seeking && lines.len() >= self.scrolled + height {
                break;
            }
            for (place, block) in self.blocks(before - 1, width, is_running).into_iter().rev() {
                lines.extend(block.into_iter().rev());
                if place.is_some() && place == self.selected && std::mem::take(&mut self.is_seeking) {
                    self.scrolled = lines.len().saturating_sub(height);
                }
            }
        }
        (self.scrolled, self.page, self.is_seeking) =
            (self.scrolled.min(lines.len().saturating_sub(height)), height.saturating_sub(1).max(1), false);
        lines.into_iter().skip(self.scrolled).take(height).rev().collect()
    }
}
