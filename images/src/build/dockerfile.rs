//! Splits a Dockerfile into instructions.
//!
//! The parsers that there are for Rust misread a here-document unless it is the first word of its command.

use anyhow::{Context, Result, bail, ensure};

use super::words;

/// Each instruction, with the options that it may have.
const KNOWN: [(&str, &[&str]); 17] = [
    ("ADD", &["checksum", "chown", "chmod", "link"]),
    ("ARG", &[]),
    ("CMD", &[]),
    ("COPY", &["from", "chown", "chmod", "link"]),
    ("ENTRYPOINT", &[]),
    ("ENV", &[]),
    ("EXPOSE", &[]),
    ("FROM", &["platform"]),
    ("HEALTHCHECK", &["interval", "timeout", "start-period", "start-interval", "retries"]),
    ("LABEL", &[]),
    ("MAINTAINER", &[]),
    ("RUN", &["mount", "network"]),
    ("SHELL", &[]),
    ("STOPSIGNAL", &[]),
    ("USER", &[]),
    ("VOLUME", &[]),
    ("WORKDIR", &[]),
];
const MAX_INSTRUCTIONS: usize = 1024;

pub struct Dockerfile {
    pub escape: char,
    /// The `ARG`s before the first stage.
    pub preamble: Vec<Instruction>,
    /// Each starts with its `FROM`.
    pub stages: Vec<Vec<Instruction>>,
}

pub struct Instruction {
    pub line: usize,
    /// In capitals.
    pub keyword: &'static str,
    options: Vec<(String, String)>,
    /// What follows its options, as one line.
    pub text: String,
    pub documents: Vec<HereDocument>,
}

pub struct HereDocument {
    pub name: String,
    pub body: String,
    /// Whether its name had no quotes.
    pub expands: bool,
}

impl Instruction {
    pub fn options<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        self.options.iter().filter(move |(its, _)| its == name).map(|(_, value)| &**value)
    }

    /// Its arguments, if they are written as a JSON array.
    pub fn list(&self) -> Option<Vec<String>> {
        serde_json::from_str(&self.text).ok()
    }
}

/// What follows `<<`, if a word starts a here-document.
pub fn marker_in(word: &str) -> Option<&str> {
    word.trim_start_matches(|c: char| c.is_ascii_digit()).strip_prefix("<<").filter(|rest| !rest.contains('<'))
}

fn first_word(text: &str) -> (&str, &str) {
    text.split_once([' ', '\t']).map_or((text, ""), |(word, rest)| (word, rest.trim_start()))
}

fn is_blank(line: &str) -> bool {
    line.trim_start().chars().next().is_none_or(|first| first == '#')
}

fn escape_of(text: &str) -> Result<char> {
    let mut escape = '\\';
    for (number, line) in (1..).zip(text.lines()) {
        let Some((name, value)) = line.strip_prefix('#').and_then(|rest| rest.split_once('=')) else { break };
        match (&*name.trim().to_ascii_lowercase(), value.trim()) {
            ("escape", "\\") | ("check", _) => {}
            ("escape", "`") => escape = '`',
            ("syntax", value) if value.contains("docker/dockerfile") => {}
            (name @ ("escape" | "syntax"), value) => bail!("line {number}: the {name} {value:?} isn't supported"),
            _ => break,
        }
    }
    Ok(escape)
}

fn documents_of<'a>(text: &str, lines: &mut impl Iterator<Item = &'a str>) -> Result<Vec<HereDocument>> {
    let (mut words, mut documents) = (words::split(text, '\\').into_iter(), Vec::new());
    while let Some(word) = words.next() {
        let Some(marker) = marker_in(word) else { continue };
        let (marker, drops_tabs) = marker.strip_prefix('-').map_or((marker, false), |rest| (rest, true));
        // Unless it is a shift, as in `$((1 << 2))`.
        let is_name =
            |word: &&str| word.starts_with(|c: char| c.is_alphabetic() || "_'\"\\".contains(c)) && !word.contains(')');
        let Some(marker) = (if marker.is_empty() { words.next() } else { Some(marker) }).filter(is_name) else {
            continue;
        };
        let (name, mut body) = (marker.replace(['\'', '"', '\\'], ""), String::new());
        loop {
            let line = lines.next().with_context(|| format!("the here-document {name} has no end"))?;
            match if drops_tabs { line.trim_start_matches('\t') } else { line } {
                line if line == name => break,
                line => body.extend([line, "\n"]),
            }
        }
        documents.push(HereDocument { expands: name == marker, name, body });
    }
    Ok(documents)
}

fn instruction<'a>(
    line: usize,
    first: &'a str,
    lines: &mut impl Iterator<Item = &'a str>,
    escape: char,
) -> Result<Instruction> {
    let (mut whole, mut part) = (String::new(), first.trim_start());
    while let Some(start) =
        part.trim_end_matches([' ', '\t']).strip_suffix(escape).filter(|start| !start.ends_with(escape))
    {
        whole.push_str(start);
        part = lines.find(|line| !is_blank(line)).unwrap_or_default();
    }
    whole.push_str(part);
    let (word, mut text) = first_word(whole.trim());
    let known = KNOWN.iter().find(|(keyword, _)| keyword.eq_ignore_ascii_case(word));
    let (keyword, allowed) = known.with_context(|| format!("the instruction {word:?} isn't supported"))?;
    let mut options = Vec::new();
    while let (word, rest) = first_word(text)
        && let Some(option) = word.strip_prefix("--")
    {
        let (name, value) = option.split_once('=').unwrap_or((option, ""));
        ensure!(allowed.contains(&name), "{keyword} --{name} isn't supported");
        options.push((name.to_owned(), value.to_owned()));
        text = rest;
    }
    ensure!(!text.is_empty(), "{keyword} needs an argument");
    let mut instruction = Instruction { line, keyword, options, text: text.to_owned(), documents: Vec::new() };
    if ["ADD", "COPY", "RUN"].contains(keyword) && instruction.list().is_none() {
        instruction.documents = documents_of(text, lines)?;
    }
    Ok(instruction)
}

pub fn parse(text: &str) -> Result<Dockerfile> {
    let text = text.trim_start_matches('\u{feff}');
    let mut file = Dockerfile { escape: escape_of(text)?, preamble: Vec::new(), stages: Vec::new() };
    let (mut lines, mut count) = ((1..).zip(text.lines()), 0);
    while let Some((line, first)) = lines.find(|(_, text)| !is_blank(text)) {
        let rest = &mut lines.by_ref().map(|(_, text)| text);
        let instruction = instruction(line, first, rest, file.escape).with_context(|| format!("line {line}"))?;
        match (instruction.keyword, file.stages.last_mut()) {
            ("FROM", _) => file.stages.push(vec![instruction]),
            (_, Some(stage)) => stage.push(instruction),
            ("ARG", None) => file.preamble.push(instruction),
            (keyword, None) => bail!("line {line}: {keyword} comes before any FROM"),
        }
        count += 1;
        ensure!(count <= MAX_INSTRUCTIONS, "it has more than {MAX_INSTRUCTIONS} instructions");
    }
    ensure!(!file.stages.is_empty(), "it has no FROM");
    Ok(file)
}
