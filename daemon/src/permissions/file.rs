//! Permissions as a TOML file.

use anyhow::Result;
use coppice_policy::HostRule;
use coppice_runtime::api::{Permissions, PolicyFile};
use coppice_runtime::{Error, parse_size};
use serde::Deserialize;

const MAX_SHOWN_CHARS: usize = 200;

#[derive(Deserialize)]
#[serde(untagged, expecting = "a size, such as \"512M\", or a number of bytes")]
enum Amount {
    Bytes(u64),
    Text(String),
}

#[derive(Deserialize)]
#[serde(try_from = "Amount")]
struct Size(u64);

impl TryFrom<Amount> for Size {
    type Error = Error;

    fn try_from(amount: Amount) -> Result<Self, Error> {
        match amount {
            Amount::Bytes(bytes) => Ok(Self(bytes)),
            Amount::Text(text) => parse_size(&text).map(Self),
        }
    }
}

/// It has no gate or review, since a project's own file would then run commands on the host.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Keys {
    read_only: Vec<String>,
    writable: Option<Vec<String>>,
    hidden: Vec<String>,
    hosts: Option<Vec<HostRule>>,
    memory: Option<Size>,
    pids: Option<u32>,
}

/// The parser's own words don't tell of a character that looks right and isn't.
fn explain(name: &str, text: &str, error: &toml::de::Error) -> Error {
    let start = text.floor_char_boundary(error.span().map_or(0, |span| span.start));
    let number = text[..start].matches('\n').count();
    let line = text.lines().nth(number).unwrap_or_default().trim_start_matches(|c| number == 0 && c == '\u{feff}');
    let is_invisible = |c: char| !"\"'\\\t".contains(c) && c.escape_debug().len() > 1;
    let show = |c: char| if is_invisible(c) { c.escape_debug().to_string() } else { c.to_string() };
    let shown: String = line.chars().take(MAX_SHOWN_CHARS).map(show).collect();
    let error = Error::invalid(format!("{name}, line {}: {}\n  {shown}", number + 1, error.message().trim()));
    match line.split('#').next().unwrap_or_default() {
        code if code.contains('\0') => error.hint("it may be UTF-16; save it as UTF-8"),
        code if code.contains(['“', '”', '„', '‘', '’']) => {
            error.hint("it has curly quotes, and TOML takes only straight ones")
        }
        code if code.contains(is_invisible) => {
            error.hint("it has an invisible character, which is shown with a backslash")
        }
        _ => error,
    }
}

/// Adds the file's lists to the others. A limit that is given apart from it wins.
pub fn read_in(mut given: Permissions) -> Result<Permissions, Error> {
    let Some(PolicyFile { name, text }) = given.file.take() else { return Ok(given) };
    let keys: Keys = toml::from_str(&text).map_err(|error| explain(&name, &text, &error))?;
    for (paths, more) in [
        (&mut given.read_only, keys.read_only),
        (&mut given.writable, keys.writable.clone().unwrap_or_default()),
        (&mut given.hidden, keys.hidden),
    ] {
        paths.extend(more.into_iter().map(Into::into));
    }
    if keys.writable.is_some() && given.writable.is_empty() {
        given.read_only.push(".".into());
    }
    keys.hosts.into_iter().for_each(|hosts| given.hosts.get_or_insert_default().extend(hosts));
    (given.memory, given.pids) = (given.memory.or(keys.memory.map(|size| size.0)), given.pids.or(keys.pids));
    Ok(given)
}
