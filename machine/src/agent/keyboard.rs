//! Tells apart the keys that a terminal sends, as far as they make up a line. Its replies to queries are no keys.

use anstyle_parse::{Params, Parser, Perform};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Key {
    Text(char),
    Backspace,
    Enter,
    /// Ctrl-C or Ctrl-U.
    Clear,
    Escape,
    /// Ctrl-Z.
    Suspend,
    /// Such as an arrow, whose effect on the line only the agent knows.
    Other,
}

#[derive(Default)]
pub struct Keyboard {
    parser: Parser,
    keys: Keys,
}

#[derive(Default)]
struct Keys {
    found: Vec<Key>,
    is_pasting: bool,
}

impl Keys {
    /// A key as kitty's and xterm's extended protocols report it.
    fn add_extended(&mut self, code: u16, modifiers: u16) {
        const SHIFT: u16 = 1;
        const CONTROL: u16 = 4;
        const LOCKS: u16 = 64 | 128;
        self.found.push(
            match (char::from_u32(code.into()).unwrap_or_default(), modifiers.saturating_sub(1) & !LOCKS) {
                ('\r', 0) => Key::Enter,
                ('\r', _) => Key::Text('\n'),
                ('\x1b', _) => Key::Escape,
                ('\x7f', 0) => Key::Backspace,
                ('c' | 'u', CONTROL) => Key::Clear,
                ('z', CONTROL) => Key::Suspend,
                // Keys that have no character, such as Shift itself.
                ('\u{e000}'..='\u{f8ff}', _) => return,
                (c, 0) if !c.is_control() => Key::Text(c),
                (c, SHIFT) if c.is_ascii_alphabetic() => Key::Text(c.to_ascii_uppercase()),
                _ => Key::Other,
            },
        );
    }
}

impl Perform for Keys {
    fn print(&mut self, c: char) {
        self.found.push(if c == '\x7f' { Key::Backspace } else { Key::Text(c) });
    }

    fn execute(&mut self, byte: u8) {
        self.found.push(match byte {
            b'\r' | b'\n' if self.is_pasting => Key::Text('\n'),
            b'\t' if self.is_pasting => Key::Text('\t'),
            b'\r' | b'\n' => Key::Enter,
            0x08 | 0x7f => Key::Backspace,
            0x03 | 0x15 => Key::Clear,
            0x1a => Key::Suspend,
            _ => Key::Other,
        });
    }

    fn csi_dispatch(&mut self, params: &Params, intermediates: &[u8], _: bool, action: u8) {
        const RELEASE: u16 = 3;
        let part = |place: usize, index: usize| params.iter().nth(place).and_then(|parts| parts.get(index).copied());
        let number = |place| part(place, 0).unwrap_or_default();
        match (action, number(0)) {
            _ if !intermediates.is_empty() || part(1, 1) == Some(RELEASE) => {}
            (b'~', mark @ (200 | 201)) => self.is_pasting = mark == 200,
            (b'~', 27) => self.add_extended(number(2), number(1)),
            (b'u', code) => self.add_extended(code, number(1)),
            (b'A'..=b'D' | b'F' | b'H' | b'Z' | b'~', _) => self.found.push(Key::Other),
            _ => {}
        }
    }

    fn esc_dispatch(&mut self, _: &[u8], _: bool, byte: u8) {
        // That one ends a reply.
        self.found.extend((byte != b'\\').then_some(Key::Other));
    }
}

impl Keyboard {
    /// `bytes` came in one piece, as a key's do.
    pub fn keys_in(&mut self, bytes: &[u8]) -> Vec<Key> {
        match bytes {
            b"\x1b" | b"\x1b\x1b" => return vec![Key::Escape],
            b"\x1b\r" => return vec![Key::Text('\n')],
            // Alt with a key, which could pass for the start of a reply, or an arrow in its other form.
            [0x1b, _] | [0x1b, b'O', _] => return vec![Key::Other],
            _ => bytes.iter().for_each(|byte| self.parser.advance(&mut self.keys, *byte)),
        }
        std::mem::take(&mut self.keys.found)
    }
}

#[cfg(test)]
mod tests {
    use Key::*;

    use super::*;

    #[test]
    fn replies_are_no_keys_and_a_pasted_line_is_not_entered() {
        let keys = |bytes: &str| Keyboard::default().keys_in(bytes.as_bytes());
        assert_eq!(
            keys("\x1b[12;1R\x1b[?62;4c\x1b[I\x1b[?1u\x1b]11;rgb:0/0/0\x1b\\\x1bP>|tmux\x1b\\\x1b[<0;3;4M\x1b[97;1:3u"),
            []
        );
        assert_eq!(keys("é\x7f\x1b[200~a\r\x1b[201~\r"), [Text('é'), Backspace, Text('a'), Text('\n'), Enter]);
        assert_eq!(
            keys("\x1b[13;2u\x1b[99;5u\x1b[27u\x1b[27;2;13~\x1b[A"),
            [Text('\n'), Clear, Escape, Text('\n'), Other]
        );
    }
}
