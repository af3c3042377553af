//! Quotes and variables in an instruction's arguments, which are read much as a shell would.

use std::collections::BTreeMap;
use std::iter::Peekable;
use std::str::Chars;

use anyhow::{Context, Result, bail, ensure};
use regex::{NoExpand, Regex};

const MAX_NESTING: usize = 64;
/// Linux passes on no longer variable, and a few that double each other would fill the memory.
const MAX_VALUE_BYTES: usize = 128 << 10;

/// For a here-document, and for all the words of an instruction together.
const MAX_TEXT_BYTES: usize = 16 << 20;

fn check_size(bytes: usize, most: usize) -> Result<()> {
    ensure!(bytes <= most, "a value is longer than {} KiB", most >> 10);
    Ok(())
}

/// Splits at spaces outside quotes and `${…}`, and changes nothing else.
pub fn split(text: &str, escape: char) -> Vec<&str> {
    let (mut words, mut start, mut quote, mut depth) = (Vec::new(), 0, None, 0);
    let mut characters = text.char_indices();
    while let Some((at, character)) = characters.next() {
        match character {
            _ if character == escape && quote != Some('\'') => drop(characters.next()),
            _ if quote == Some(character) => quote = None,
            _ if quote.is_some() => {}
            '\'' | '"' => quote = Some(character),
            '{' if text[..at].ends_with('$') => depth += 1,
            '}' if depth > 0 => depth -= 1,
            ' ' | '\t' if depth == 0 => words.push(&text[std::mem::replace(&mut start, at + 1)..at]),
            _ => {}
        }
    }
    words.push(&text[start..]);
    words.retain(|word| !word.is_empty());
    words
}

/// The variables that an instruction sees.
#[derive(Clone)]
pub struct Scope {
    pub variables: BTreeMap<String, String>,
    pub escape: char,
}

#[derive(Clone, Copy, PartialEq)]
enum Quoting {
    None,
    Double,
    /// Quotes are only text there.
    HereDocument,
    /// In a compose file only `$` means anything, and two stand for one.
    Compose,
}

type Text<'a> = Peekable<Chars<'a>>;

impl Scope {
    pub fn expand(&self, word: &str) -> Result<String> {
        self.value_of(word, Quoting::None)
    }

    fn value_of(&self, text: &str, quoting: Quoting) -> Result<String> {
        let (value, _) = self.until(&mut text.chars().peekable(), &[], quoting, 0)?;
        check_size(value.len(), MAX_VALUE_BYTES).map(|()| value)
    }

    /// Expands one of an instruction's words, and adds its length to their `total`.
    fn expand_among(&self, word: &str, total: &mut usize) -> Result<String> {
        let value = self.expand(word)?;
        *total += value.len();
        check_size(*total, MAX_TEXT_BYTES).map(|()| value)
    }

    pub fn expand_document(&self, body: &str) -> Result<String> {
        Ok(self.until(&mut body.chars().peekable(), &[], Quoting::HereDocument, 0)?.0)
    }

    pub fn interpolate(&self, text: &str) -> Result<String> {
        self.value_of(text, Quoting::Compose)
    }

    pub fn words(&self, text: &str) -> Result<Vec<String>> {
        let mut total = 0;
        split(text, self.escape).into_iter().map(|word| self.expand_among(word, &mut total)).collect()
    }

    /// `NAME=VALUE` any number of times, or the older `NAME VALUE`.
    pub fn pairs(&self, text: &str) -> Result<Vec<(String, String)>> {
        let words = split(text, self.escape);
        let pairs = match text.split_once([' ', '\t']) {
            Some((name, value)) if !words[0].contains('=') => vec![Some((name, value.trim_start()))],
            _ => words.into_iter().map(|word| word.split_once('=').filter(|(name, _)| !name.is_empty())).collect(),
        };
        let mut total = 0;
        let expand = |pair: Option<(&str, &str)>| {
            let (name, value) = pair.context("each of its words must be NAME=VALUE")?;
            Ok((self.expand_among(name, &mut total)?, self.expand_among(value, &mut total)?))
        };
        pairs.into_iter().map(expand).collect()
    }

    /// Expands up to one of `ends`, and tells which it was. With none, that is all of the text.
    fn until(&self, text: &mut Text, ends: &[char], quoting: Quoting, depth: usize) -> Result<(String, Option<char>)> {
        ensure!(depth <= MAX_NESTING, "it is nested more than {MAX_NESTING} deep");
        let (mut value, escape) = (String::new(), if quoting == Quoting::HereDocument { '\\' } else { self.escape });
        while let Some(character) = text.next() {
            match (character, quoting) {
                _ if ends.contains(&character) => return Ok((value, Some(character))),
                ('$', Quoting::Compose) if text.next_if_eq(&'$').is_some() => value.push('$'),
                (_, Quoting::None) if character == escape => value.extend(text.next()),
                _ if character == escape && quoting != Quoting::Compose => {
                    let is_special = |next: &char| ['$', escape].contains(next) || ends.contains(next);
                    value.push(text.next_if(is_special).unwrap_or(escape));
                }
                ('$', _) => value += &self.variable(text, quoting, depth + 1)?,
                ('"', Quoting::None) => value += &self.until(text, &['"'], Quoting::Double, depth + 1)?.0,
                ('\'', Quoting::None) => {
                    value.extend(std::iter::from_fn(|| text.next_if(|next| *next != '\'')));
                    text.next().context("a ' is missing")?;
                }
                _ => value.push(character),
            }
            check_size(value.len(), if quoting == Quoting::HereDocument { MAX_TEXT_BYTES } else { MAX_VALUE_BYTES })?;
        }
        ends.last().map_or(Ok((value, None)), |end| bail!("a {end} is missing"))
    }

    /// After its `$`.
    fn variable(&self, text: &mut Text, around: Quoting, depth: usize) -> Result<String> {
        let has_braces = text.next_if_eq(&'{').is_some();
        let name =
            String::from_iter(std::iter::from_fn(|| text.next_if(|next| next.is_alphanumeric() || *next == '_')));
        let found = self.variables.get(&name).cloned();
        if !has_braces {
            return Ok(if name.is_empty() { "$".to_owned() } else { found.unwrap_or_default() });
        }
        let has_colon = text.next_if_eq(&':').is_some();
        let operator = text.next().context("a } is missing")?;
        let is_doubled = "#%/".contains(operator) && text.next_if_eq(&operator).is_some();
        let mut word = |ends: &[char]| {
            self.until(text, ends, if around == Quoting::Compose { around } else { Quoting::None }, depth)
        };
        let (value, set) = (found.clone().unwrap_or_default(), found.filter(|value| !has_colon || !value.is_empty()));
        Ok(match (operator, has_colon) {
            ('}', false) => value,
            ('-', _) => set.unwrap_or(word(&['}'])?.0),
            ('+', _) => set.and(Some(word(&['}'])?.0)).unwrap_or_default(),
            ('?', _) => {
                let message = word(&['}'])?.0;
                set.with_context(|| format!("{name} must be set: {message}"))?
            }
            ('#', false) => {
                Regex::new(&format!("(?s)^{}", pattern(&word(&['}'])?.0, is_doubled)))?.replace(&value, "").into()
            }
            ('%', false) => {
                let rest = if is_doubled { ".*?" } else { ".*" };
                Regex::new(&format!("(?s)^({rest}){}$", pattern(&word(&['}'])?.0, true)))?.replace(&value, "$1").into()
            }
            ('/', false) => {
                let (old, end) = word(&['/', '}'])?;
                let new = if end == Some('/') { word(&['}'])?.0 } else { String::new() };
                let old = Regex::new(&pattern(&old, true))?;
                if is_doubled {
                    check_size(old.find_iter(&value).count().saturating_mul(new.len()), MAX_VALUE_BYTES)?;
                }
                old.replacen(&value, usize::from(!is_doubled), NoExpand(&new)).into()
            }
            _ => bail!("${{{name}{}{operator}…}} isn't supported", if has_colon { ":" } else { "" }),
        })
    }
}

/// The regular expression for a shell's pattern.
fn pattern(glob: &str, is_greedy: bool) -> String {
    regex::escape(glob).replace(r"\?", ".").replace(r"\*", if is_greedy { ".*" } else { ".*?" })
}
