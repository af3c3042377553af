//! What an agent's terminal shows. A step keeps it, so that it can be drawn again without the agent's help.

use std::collections::BTreeMap;
use std::fmt::Write;

use anstyle_parse::{Params, Parser, Perform};
use avt::{Color, Pen, Terminal};
use coppice_runtime::api::Size;

/// No more rows or columns are kept track of.
const MAX_SIDE: u16 = 1000;
/// The private modes that say what a terminal sends, and which screen it shows: the cursor keys, the mouse, focus, the other
/// screen, pastes, and changes of its colours and its size.
const MODES: [u16; 14] = [1, 1000, 1002, 1003, 1004, 1005, 1006, 1007, 1015, 1016, 1049, 2004, 2031, 2048];
const MAX_KEYBOARD_MODES: usize = 16;
/// Ends a sequence that was cut off, and undoes all that an agent may have set.
const RESET: &str = concat!(
    "\x18\x1b[?2026l\x1b[<16u\x1b[?1047l\x1b[<16u\x1b[>4m\x1b[m\x1b[r\x1b[?7h\x1b[?25h\x1b[?1l\x1b[?1000l\x1b[?1002l\x1b[?1003l",
    "\x1b[?1004l\x1b[?1006l\x1b[?2004l\x1b[?2031l\x1b[?2048l"
);

pub struct Screen {
    terminal: Terminal,
    /// The start of a character whose rest has yet to come.
    partial: Vec<u8>,
    parser: Parser,
    modes: Modes,
}

/// What a terminal has been told beside its picture.
#[derive(Default)]
struct Modes {
    private: BTreeMap<u16, bool>,
    /// The stack of kitty's keyboard protocol.
    keyboard: Vec<u16>,
    /// xterm's `modifyOtherKeys`.
    other_keys: u16,
    margins: Option<(u16, u16)>,
}

impl Perform for Modes {
    fn csi_dispatch(&mut self, params: &Params, intermediates: &[u8], _: bool, action: u8) {
        let numbers = || params.iter().map(|parts| parts[0]);
        let number = |place| numbers().nth(place).unwrap_or_default();
        match (intermediates, action) {
            (b"?", b'h' | b'l') => {
                let modes = numbers().map(|mode| if [47, 1047].contains(&mode) { 1049 } else { mode });
                self.private.extend(modes.filter(|mode| MODES.contains(mode)).map(|mode| (mode, action == b'h')));
            }
            (b">", b'u') if self.keyboard.len() < MAX_KEYBOARD_MODES => self.keyboard.push(number(0)),
            (b"<", b'u') => self.keyboard.truncate(self.keyboard.len().saturating_sub(number(0).max(1).into())),
            (b">", b'm') if number(0) == 4 => self.other_keys = number(1),
            (b"", b'r') => self.margins = Some((number(0), number(1))).filter(|(_, bottom)| *bottom > 0),
            _ => {}
        }
    }
}

fn sides(Size { rows, columns }: Size) -> (usize, usize) {
    (columns.clamp(1, MAX_SIDE).into(), rows.clamp(1, MAX_SIDE).into())
}

fn write_pen(out: &mut String, pen: &Pen) {
    let effects = [
        (pen.is_bold(), ";1"),
        (pen.is_faint(), ";2"),
        (pen.is_italic(), ";3"),
        (pen.is_underline(), ";4"),
        (pen.is_blink(), ";5"),
        (pen.is_inverse(), ";7"),
        (pen.is_strikethrough(), ";9"),
    ];
    out.extend(["\x1b[0"].into_iter().chain(effects.into_iter().filter(|(is_set, _)| *is_set).map(|(_, code)| code)));
    for (color, first) in [(pen.foreground(), 30), (pen.background(), 40)] {
        let _ = match color {
            Some(Color::Indexed(index @ ..8)) => write!(out, ";{}", first + index),
            Some(Color::Indexed(index @ ..16)) => write!(out, ";{}", first + 52 + index),
            Some(Color::Indexed(index)) => write!(out, ";{};5;{index}", first + 8),
            Some(Color::RGB(rgb)) => write!(out, ";{};2;{};{};{}", first + 8, rgb.r, rgb.g, rgb.b),
            None => Ok(()),
        };
    }
    out.push('m');
}

fn write_row(out: &mut String, row: &avt::Row) {
    let cells = row.cells();
    let used = cells.iter().rposition(|cell| cell.char() != ' ' || !cell.pen().is_default()).map_or(0, |last| last + 1);
    let mut pen = &Pen::default();
    for cell in cells[..used].iter().filter(|cell| cell.width() > 0) {
        if cell.pen() != pen {
            pen = cell.pen();
            write_pen(out, pen);
        }
        out.push(cell.char());
    }
    if !pen.is_default() {
        out.push_str("\x1b[m");
    }
}

impl Screen {
    /// The text that leaves a terminal fit for a shell, whatever an agent has made of it.
    pub fn farewell() -> Vec<u8> {
        format!("{RESET}\x1b[999H\r\n").into()
    }

    /// The text that puts a message over its first lines, until it is [repainted](Screen::repaint).
    pub fn banner(&self, message: &str) -> String {
        let message = message.replace(char::is_control, " ");
        format!("\x18\x1b[H\x1b[0;7m{message}\x1b[K\x1b[m{}", self.cursor())
    }

    pub fn new(size: Size) -> Self {
        Self::with_scrollback(size, 0)
    }

    fn with_scrollback(size: Size, lines: usize) -> Self {
        let (columns, rows) = sides(size);
        let terminal = Terminal::with_scrollback(columns, rows, Some(lines)).expect("neither side is 0");
        Self { terminal, partial: Vec::new(), parser: Parser::default(), modes: Modes::default() }
    }

    pub fn feed(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|byte| self.parser.advance(&mut self.modes, *byte));
        let bytes = [&std::mem::take(&mut self.partial), bytes].concat();
        for chunk in bytes.utf8_chunks() {
            self.terminal.feed(chunk.valid());
            self.partial = chunk.invalid().to_vec();
        }
    }

    pub fn resize(&mut self, size: Size) {
        let (columns, rows) = sides(size);
        if self.terminal.size() != (columns, rows) {
            self.terminal.resize(columns, rows);
            self.modes.margins = None;
        }
    }

    /// The text that draws it on a terminal that has been [`RESET`], and sets that terminal's modes. It asks for no reply.
    pub fn picture(&self) -> String {
        let Modes { private, keyboard, other_keys, margins } = &self.modes;
        let set = private.iter().filter(|(_, is_set)| **is_set);
        let mut out = String::from_iter(set.map(|(mode, _)| format!("\x1b[?{mode}h")));
        out.extend(keyboard.iter().map(|flags| format!("\x1b[>{flags}u")));
        out.extend((*other_keys > 0).then(|| format!("\x1b[>4;{other_keys}m")));
        out += &self.rows();
        out.extend(margins.map(|(top, bottom)| format!("\x1b[{top};{bottom}r")));
        out + &self.cursor()
    }

    /// Like [`Screen::picture`], for a terminal that has its modes already.
    pub fn repaint(&self) -> String {
        self.rows() + &self.cursor()
    }

    fn rows(&self) -> String {
        let mut out = "\x1b[m".to_owned();
        for (number, row) in (1..).zip(self.terminal.screen().visible_rows()) {
            out += &format!("\x1b[{number}H\x1b[K");
            write_row(&mut out, row);
        }
        out
    }

    fn cursor(&self) -> String {
        let cursor = self.terminal.cursor();
        format!("\x1b[{};{}H\x1b[?25{}", cursor.row + 1, cursor.col + 1, if cursor.visible { 'h' } else { 'l' })
    }

    /// The plain text that it shows after `output`, with the lines that this has scrolled out of sight.
    pub fn text_after(&self, output: &[u8]) -> String {
        let (columns, rows) = self.terminal.size();
        let mut later = Self::with_scrollback(Size { rows: rows as u16, columns: columns as u16 }, MAX_SIDE.into());
        later.feed(self.picture().as_bytes());
        later.feed(output);
        let lines = later.terminal.screen().all_rows().map(|row| row.text().trim_end().to_owned());
        Vec::from_iter(lines).join("\n").trim_matches('\n').to_owned()
    }

    /// The text that puts it on a user's terminal, whatever that shows now, which goes into its scrollback. So do the lines
    /// that `earlier` output has scrolled out of sight.
    pub fn redraw(&self, earlier: &[u8]) -> Vec<u8> {
        let (columns, rows) = self.terminal.size();
        let past_size = Size { rows: rows as u16, columns: columns as u16 };
        let mut past = Self::with_scrollback(past_size, usize::from(MAX_SIDE));
        past.feed(earlier);
        let mut out = format!("{RESET}\x1b[{rows}H");
        let all = Vec::from_iter(past.terminal.primary_screen().all_rows());
        for row in &all[..all.len().saturating_sub(rows)] {
            out += "\r\n";
            write_row(&mut out, row);
        }
        // A step of store 1 has no picture, so its output stands in.
        let is_blank = self.picture() == Self::new(past_size).picture();
        (out + &"\r\n".repeat(rows) + &if is_blank { past.picture() } else { self.picture() }).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SIZE: Size = Size { rows: 4, columns: 10 };

    fn after(output: &[u8]) -> Screen {
        let mut screen = Screen::new(SIZE);
        output.chunks(1).for_each(|byte| screen.feed(byte));
        screen
    }

    #[test]
    fn a_picture_draws_the_same_screen_and_asks_nothing() {
        let output = "gone\r\n\x1b[c\x1b[6n\x1b[?2004;1004h\x1b[>1u\x1b[>5u\x1b[<u\x1b[1;91m漢字\x1b[m a\r\n\r\n\r\n0123456789\x1b[2;3H\x1b[?25l";
        let picture = after(output.as_bytes()).picture();
        assert_eq!(after(picture.as_bytes()).picture(), picture);
        let rows = "\x1b[1H\x1b[K\x1b[0;1;91m漢字\x1b[0m a\x1b[2H\x1b[K\x1b[3H\x1b[K\x1b[4H\x1b[K0123456789";
        assert_eq!(picture, format!("\x1b[?1004h\x1b[?2004h\x1b[>1u\x1b[m{rows}\x1b[2;3H\x1b[?25l"));
    }

    #[test]
    fn its_text_has_what_was_drawn_over_and_what_has_scrolled_away() {
        let text = after(b"\x1b[1mwait").text_after("\r\x1b[Ké\r\n1\r\n2\r\n3\r\n\x1b[31m4\r\n".as_bytes());
        assert_eq!(text, "é\n1\n2\n3\n4");
    }

    #[test]
    fn without_a_picture_the_output_is_drawn() {
        assert!(Screen::new(SIZE).redraw(b"last> ").ends_with(after(b"last> ").picture().as_bytes()));
    }

    #[test]
    fn any_output_and_any_size_give_a_picture() {
        let (mut random, mut screen) = (fastrand::Rng::with_seed(1), Screen::new(SIZE));
        let parts =
            ["\x1b[", "\x1b[?", "\x1b", "9999", "1049", "2", ";", "\r", "\n", "\t", "\x08", "漢", "e\u{301}", "\x1b]"];
        for _ in 0..50_000 {
            match random.u8(..100) {
                0 => screen.resize(Size { rows: random.u16(..6), columns: random.u16(..6) }),
                1 => assert!(screen.picture().contains("\x1b[1H")),
                2..50 => screen.feed(&[random.u8(..)]),
                _ => screen.feed(random.choice(parts).unwrap().as_bytes()),
            }
        }
    }
}
