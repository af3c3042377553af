//! The settings at the top of an entry. They look like YAML, which would refuse `hosts: *.pypi.org` or a second colon.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use regex::Regex;

fn unquoted(value: &str) -> &str {
    let inside = |quote| value.strip_prefix(quote)?.strip_suffix(quote).filter(|inside| !inside.contains(quote));
    inside('"').or(inside('\'')).unwrap_or(value)
}

/// The `key: value` lines between two lines of `---`, and the text after them. A value may go on in indented lines, or
/// in lines of `- item`, which it then has with commas between.
pub fn front_matter(text: &str) -> (BTreeMap<&str, String>, &str) {
    static PARTS: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"(?sm)\A\s*---[ \t]*\n(.*?)^---[ \t]*$(.*)").expect("it is valid"));
    let [head, body] = PARTS.captures(text).map_or(["", text], |found| found.extract().1);
    let (mut fields, mut key_indent) = (Vec::<(&str, String)>::new(), 0);
    for line in head.lines().filter(|line| !line.trim().is_empty() && !line.trim().starts_with('#')) {
        let (indent, line) = (line.len() - line.trim_start().len(), line.trim());
        match (fields.last_mut(), line.strip_prefix("- ")) {
            (Some((_, value)), Some(item)) => *value += &format!("{}{item}", if value.is_empty() { "" } else { ", " }),
            (Some((_, value)), None) if indent > key_indent => *value += &format!(" {line}"),
            _ => {
                let (key, value) = line.split_once(':').unwrap_or((line, ""));
                let value =
                    Some(value.trim()).filter(|value| !["|", ">"].contains(&value.trim_end_matches(['-', '+'])));
                fields.push((key.trim(), value.unwrap_or_default().to_owned()));
                key_indent = indent;
            }
        }
    }
    (fields.into_iter().map(|(key, value)| (key, unquoted(value.trim()).to_owned())).collect(), body.trim())
}

/// The items of a list with commas, which may be in brackets.
pub fn items(value: &str) -> impl Iterator<Item = &str> {
    let inside = value.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(value);
    inside.split(',').map(|item| unquoted(item.trim())).filter(|item| !item.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_reads_the_same_however_it_is_laid_out() {
        for text in [
            "---\ndescription: Use when: café\nhidden: a, é b\n---\nBody",
            "\n--- \n\ndescription: 'Use when: café'\n# secrets\nhidden: [\"a\", 'é b']\n---\t\n\nBody\n",
            "---\ndescription: >-\n  Use when:\n\n  café\nhidden:\n  - a\n  - \"é b\"\n---\nBody",
            "---\n description: Use when: café\n hidden:\n- a\n- é b\n---\nBody",
        ] {
            let (fields, body) = front_matter(text);
            assert_eq!((fields.len(), &*fields["description"], body), (2, "Use when: café", "Body"), "{text}");
            assert_eq!(Vec::from_iter(items(&fields["hidden"])), ["a", "é b"]);
        }
        assert_eq!(front_matter("Above\n---\na: b\n---\n").0.len(), 0);
    }
}
