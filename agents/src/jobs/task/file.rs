//! Tasks in a file: TOML, or one JSON object a line.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use coppice_runtime::parse_duration;
use serde::Deserialize;
use serde_json::Value;

use super::Task;
use crate::common::text::{CURLY_QUOTES, typed_text};
use crate::jobs::check::{Check, Sees};

const MAX_BYTES: u64 = 256 << 20;

/// A task's keys. At the top of a TOML file, they are the defaults of its tasks.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
struct Keys {
    name: Option<String>,
    dir: Option<PathBuf>,
    image: Option<String>,
    prompt: Option<String>,
    setup: Option<String>,
    solution: Option<String>,
    check: Option<String>,
    score: Option<String>,
    check_files: Option<PathBuf>,
    check_sees: Option<Sees>,
    check_timeout: Option<String>,
    pass_at: Option<f64>,
    score_range: Option<[f64; 2]>,
    protect: Option<Vec<String>>,
    held_out: Option<bool>,
    /// A task's own add to the defaults, as do its `metadata`.
    #[serde(default)]
    env: BTreeMap<String, String>,
    #[serde(default)]
    metadata: BTreeMap<String, Value>,
    #[serde(default)]
    task: Vec<Keys>,
}

impl Keys {
    fn into_task(self, usual: &Self, folder: &Path) -> Result<Task> {
        macro_rules! key {
            ($name:ident) => {
                self.$name.clone().or_else(|| usual.$name.clone())
            };
        }
        ensure!(self.task.is_empty(), "it has tasks of its own");
        let scorer = if self.check.is_some() || self.score.is_some() { &self } else { usual };
        let (command, prints_reward) = match (&scorer.check, &scorer.score) {
            (Some(command), None) => (command, false),
            (None, Some(command)) => (command, true),
            _ => bail!("it needs either `check` or `score`"),
        };
        let (dir, image) =
            (key!(dir).map(|dir| folder.join(dir)), key!(image).map(|source| super::image_in(folder, source)));
        ensure!(dir.is_some() || image.is_some(), "it has no `dir` and no `image`");
        let check = Check {
            command: command.clone(),
            prints_reward,
            files: key!(check_files).map(|files| folder.join(files).into()),
            sees: key!(check_sees).unwrap_or_default(),
            timeout_ms: key!(check_timeout)
                .map(|time| parse_duration(&time))
                .transpose()?
                .map(|time| time.as_millis() as u64),
            pass_at: key!(pass_at),
            range: self.score_range.or(usual.score_range.filter(|_| prints_reward)),
            protect: key!(protect).unwrap_or_default(),
        };
        Ok(Task {
            name: self.name.clone().unwrap_or_default(),
            dir: dir.unwrap_or_default().into(),
            image,
            extras: Default::default(),
            prompt: key!(prompt).context("it has no `prompt`")?,
            setup: key!(setup),
            solution: key!(solution),
            check,
            held_out: key!(held_out).unwrap_or_default(),
            env: usual.env.clone().into_iter().chain(self.env).collect(),
            metadata: plain_metadata(usual.metadata.clone().into_iter().chain(self.metadata)),
        })
    }
}

/// Metadata with TOML's dates as text. The parser gives each date as an object with one private field.
pub fn plain_metadata(fields: impl IntoIterator<Item = (String, Value)>) -> BTreeMap<String, Value> {
    fn plain(value: Value) -> Value {
        match value {
            Value::Object(ref fields) if let Some(date) = fields.get("$__toml_private_datetime") => date.clone(),
            Value::Object(fields) => plain_metadata(fields).into_iter().collect(),
            Value::Array(items) => items.into_iter().map(plain).collect(),
            value => value,
        }
    }
    fields.into_iter().map(|(name, value)| (name, plain(value))).collect()
}

/// A parser's error, with a remark if the line has a word processor's quotes or spaces, which are hard to see.
fn syntax_error(message: &str, line: &str) -> anyhow::Error {
    let mut firsts =
        line.split(['=', ':', '{', '[', ',']).filter_map(|part| part.trim_start_matches(' ').chars().next());
    let remark = match firsts.find(|first| !first.is_ascii() && !first.is_alphanumeric()) {
        Some(first) if CURLY_QUOTES.contains(&first) => " (it has curly quotes)",
        Some(first) if first.is_whitespace() => " (it has a no-break space)",
        _ => "",
    };
    anyhow!("{}{remark}", message.trim())
}

pub fn parse_toml<T: serde::de::DeserializeOwned>(text: &str) -> Result<T> {
    toml::from_str(text).map_err(|error| {
        let index = error.span().map_or(0, |span| text.bytes().take(span.start).filter(|byte| *byte == b'\n').count());
        syntax_error(error.message(), text.lines().nth(index).unwrap_or_default())
            .context(format!("line {}", index + 1))
    })
}

/// Reads a file of tasks. Relative paths start at the file's folder.
pub fn read(path: &Path) -> Result<Vec<Task>> {
    let mut file = std::fs::File::open(path)?.take(MAX_BYTES + 1);
    let text = typed_text(&mut file);
    ensure!(file.limit() > 0, "it is larger than {} MiB", MAX_BYTES >> 20);
    let (text, folder) = (text?, path.parent().unwrap_or(path));
    ensure!(!text.trim().is_empty(), "it is empty");
    if path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("jsonl")) {
        let task = |line| {
            serde_json::from_str::<Keys>(line)
                .map_err(|error| syntax_error(&error.to_string().replace(" at line 1 ", " at "), line))
                .and_then(|keys| keys.clone().into_task(&keys, folder))
        };
        let lines = (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty());
        return lines.map(|(number, line)| task(line).with_context(|| format!("line {number}"))).collect();
    }
    ensure!(
        !text.trim_start().starts_with('{'),
        "it has JSON, which must be one task a line in a file that ends in .jsonl"
    );
    let mut usual: Keys = parse_toml(&text)?;
    let tasks =
        Some(std::mem::take(&mut usual.task)).filter(|tasks| !tasks.is_empty()).unwrap_or_else(|| vec![usual.clone()]);
    (1..)
        .zip(tasks)
        .map(|(number, keys)| keys.into_task(&usual, folder).with_context(|| format!("task {number}")))
        .collect()
}
