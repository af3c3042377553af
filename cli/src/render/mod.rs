//! Output for people.

mod changes;
mod elsewhere;
mod graph;
mod history;
pub mod jobs;
mod runs;
pub mod sessions;
mod status;
mod summary;
mod supervision;
pub mod team;

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};

use anstyle::Style;
pub use changes::{applied, merged, name_status, patches, stat, synced, work};
pub use elsewhere::{images, remote, transferred};
pub use graph::graph;
pub use history::{failure, log, log_in_brief, output_in, show, subject, unrecorded};
pub use runs::{arguments_of, brief, replayed, response_heading};
pub use status::*;
pub use summary::{allowed, profiles, summary, undone};
pub use supervision::{describe_whole, notice, policy, refusal};

pub mod style {
    use anstyle::{AnsiColor, Style};

    pub const ERROR: Style = AnsiColor::Red.on_default().bold();
    pub const WARNING: Style = AnsiColor::Yellow.on_default().bold();
    pub const HINT: Style = AnsiColor::Cyan.on_default().bold();
    pub const HEADING: Style = Style::new().bold();
    pub const FAINT: Style = Style::new().dimmed();
    pub const ID: Style = AnsiColor::Yellow.on_default();
    pub const HUNK: Style = AnsiColor::Cyan.on_default();
    pub const GOOD: Style = AnsiColor::Green.on_default();
    pub const BAD: Style = AnsiColor::Red.on_default();
}

/// Output for people. Whatever is formatted into it is made [`printable`]; only bytes pass as they are.
pub struct Out<'a> {
    writer: Box<dyn Write + 'a>,
    is_terminal: bool,
    has_color: bool,
}

impl<'a> Out<'a> {
    pub fn new(writer: impl Write + 'a) -> Self {
        let has_color = anstream::AutoStream::choice(&io::stdout()) != anstream::ColorChoice::Never;
        Self { writer: Box::new(writer), is_terminal: io::stdout().is_terminal(), has_color }
    }

    pub fn plain(writer: impl Write + 'a) -> Self {
        Self { writer: Box::new(writer), is_terminal: false, has_color: false }
    }

    pub fn span(&mut self, style: Style, text: impl Display) -> io::Result<()> {
        let (text, style) = (printable(&text.to_string()), if self.has_color { style } else { Style::new() });
        if text.is_empty() { Ok(()) } else { write!(self.writer, "{style}{text}{style:#}") }
    }

    pub fn line(&mut self, style: Style, text: impl Display) -> io::Result<()> {
        self.span(style, text).and_then(|()| writeln!(self))
    }

    /// Columns as wide as their widest cell. The first row is the heading.
    fn table<const N: usize>(&mut self, heading: [&str; N], rows: impl Iterator<Item = [String; N]>) -> io::Result<()> {
        let rows: Vec<_> = [heading.map(str::to_owned)].into_iter().chain(rows).collect();
        let widths: [usize; N] =
            std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
        for (index, row) in rows.iter().enumerate() {
            let cells: Vec<_> = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
            self.line(if index == 0 { style::HEADING } else { Style::new() }, one_line(cells.join("  ").trim_end()))?;
        }
        Ok(())
    }
}

impl Write for Out<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.writer.write(bytes)
    }

    fn write_fmt(&mut self, text: std::fmt::Arguments) -> io::Result<()> {
        self.span(Style::new(), text)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.writer.flush()
    }
}

/// Whether it would act on a terminal, or reorder the text around it.
fn is_active(c: char) -> bool {
    c.is_control() && !matches!(c, '\n' | '\t') || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn escaped(text: &str, escape: impl Fn(char) -> String) -> String {
    text.chars().fold(String::with_capacity(text.len()), |mut all, c| {
        if is_active(c) {
            all.push_str(&escape(c))
        } else {
            all.push(c)
        }
        all
    })
}

/// Escapes each character that would act on a terminal, since a branch may have written the text.
pub fn printable(text: &str) -> String {
    escaped(text, |c| c.escape_default().to_string())
}

/// As [`printable`], for JSON, which itself escapes only the first 32 of the control characters.
pub fn printable_json(json: &str) -> String {
    escaped(json, |c| format!("\\u{:04x}", u32::from(c)))
}

pub fn one_line(text: &str) -> String {
    printable(text).replace('\n', "\\n")
}

pub fn counted(count: impl TryInto<u64>, noun: &str) -> String {
    let count = count.try_into().unwrap_or(u64::MAX);
    format!("{} {noun}{}", indicatif::HumanCount(count), if count == 1 { "" } else { "s" })
}
