//! Text as the page shows it: printable, and of a bounded length.

use indicatif::HumanBytes;

use crate::render::printable;

/// How much is shown of one text, or of one file's patch.
const MOST_BYTES: usize = 64 << 10;

/// A printable text of a bounded length. It keeps both ends, which is where a long output says most.
pub fn clipped(text: &str) -> String {
    let text = text.trim_end_matches(['\r', '\n']);
    let shown = |part: &str| printable(&part.replace("\r\n", "\n"));
    if text.len() <= MOST_BYTES {
        return shown(text);
    }
    let (head, tail) = (text.floor_char_boundary(MOST_BYTES / 2), text.ceil_char_boundary(text.len() - MOST_BYTES / 2));
    let left_out = HumanBytes((tail - head) as u64);
    format!(
        "{}\n[{left_out} left out here, which the command line prints]\n{}",
        shown(&text[..head]),
        shown(&text[tail..])
    )
}

/// The lines of a diff, with each carriage return as ␍ unless all of them have one. Also says whether it changes the endings.
pub fn with_line_endings(hunks: &str) -> (String, Option<&'static str>) {
    // For the removed lines, the added ones and the others: whether one ends in LF, and whether one in CRLF.
    let mut endings = [[false; 2]; 3];
    let mut lines = hunks.split_inclusive('\n').peekable();
    while let Some(line) = lines.next() {
        let has_no_ending = lines.peek().is_some_and(|next| next.starts_with('\\'));
        if let Some(kind) = "-+ ".chars().position(|sign| line.starts_with(sign)).filter(|_| !has_no_ending) {
            endings[kind][usize::from(line.ends_with("\r\n"))] = true;
        }
    }
    let remark = match endings {
        [[true, false], [false, true], _] => Some("LF becomes CRLF"),
        [[false, true], [true, false], _] => Some("CRLF becomes LF"),
        _ if !endings.iter().any(|[lf, _]| *lf) => return (hunks.to_owned(), None),
        _ => None,
    };
    (hunks.replace("\r\n", "␍\n"), remark)
}
