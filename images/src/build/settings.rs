//! The instructions that only say how an image is meant to be run. They are kept in the shape of Docker's configuration.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};

use super::State;
use super::dockerfile::Instruction;
use super::words::Scope;

const DURATIONS: [(&str, &str); 4] = [
    ("interval", "Interval"),
    ("timeout", "Timeout"),
    ("start-period", "StartPeriod"),
    ("start-interval", "StartInterval"),
];

fn healthcheck(instruction: &Instruction) -> Result<Value> {
    let (kind, command) = instruction.text.split_once([' ', '\t']).unwrap_or((&instruction.text, ""));
    let test = match (&*kind.to_ascii_uppercase(), command.trim(), serde_json::from_str::<Vec<String>>(command)) {
        ("NONE", "", _) => vec!["NONE".to_owned()],
        ("CMD", _, Ok(list)) => [vec!["CMD".to_owned()], list].concat(),
        ("CMD", command, _) if !command.is_empty() => vec!["CMD-SHELL".to_owned(), command.to_owned()],
        _ => bail!("it must be NONE, or CMD and a command"),
    };
    let mut check = json!({ "Test": test });
    for (option, field) in DURATIONS {
        if let Some(text) = instruction.options(option).last() {
            let duration = text.parse::<jiff::SignedDuration>().ok().and_then(|it| u64::try_from(it.as_nanos()).ok());
            check[field] = duration.with_context(|| format!("{text:?} is no duration"))?.into();
        }
    }
    if let Some(text) = instruction.options("retries").last() {
        check["Retries"] = text.parse::<u32>().with_context(|| format!("{text:?} is no number of retries"))?.into();
    }
    Ok(check)
}

fn ports(word: &str) -> Result<Vec<String>> {
    let (range, protocol) = word.split_once('/').unwrap_or((word, "tcp"));
    let (first, last) = range.split_once('-').unwrap_or((range, range));
    let (first, last) =
        first.parse::<u16>().ok().zip(last.parse().ok()).with_context(|| format!("{word:?} is no port"))?;
    Ok((first..=last).map(|port| format!("{port}/{}", protocol.to_ascii_lowercase())).collect())
}

impl State {
    pub(super) fn in_shell(&self, script: String) -> Vec<String> {
        let shell =
            self.config.get("Shell").and_then(|shell| serde_json::from_value::<Vec<String>>(shell.clone()).ok());
        [shell.unwrap_or_else(|| vec!["/bin/sh".to_owned(), "-c".to_owned()]), vec![script]].concat()
    }

    fn extend(&mut self, field: &str, more: impl IntoIterator<Item = (String, Value)>) {
        let mut all = self.config.get(field).and_then(Value::as_object).cloned().unwrap_or_else(Map::new);
        all.extend(more);
        self.config.insert(field.to_owned(), all.into());
    }

    pub(super) fn set(&mut self, instruction: &Instruction, scope: &Scope) -> Result<()> {
        let (text, as_set) = (&instruction.text, |name| (name, json!({})));
        let command = |state: &Self| instruction.list().unwrap_or_else(|| state.in_shell(text.clone()));
        let (field, value) = match instruction.keyword {
            "CMD" => {
                self.has_own_command = true;
                ("Cmd", command(self).into())
            }
            "ENTRYPOINT" => {
                // The base's arguments were for another program.
                self.config.retain(|field, _| field != "Cmd" || self.has_own_command);
                ("Entrypoint", command(self).into())
            }
            "HEALTHCHECK" => ("Healthcheck", healthcheck(instruction)?),
            "SHELL" => {
                ("Shell", instruction.list().filter(|list| !list.is_empty()).context("it must be a JSON array")?.into())
            }
            "STOPSIGNAL" => ("StopSignal", scope.expand(text)?.into()),
            "LABEL" => {
                self.extend("Labels", scope.pairs(text)?.into_iter().map(|(name, value)| (name, value.into())));
                return Ok(());
            }
            "EXPOSE" => {
                let words = scope.words(text)?.join(" ");
                self.extend(
                    "ExposedPorts",
                    words.split_whitespace().map(ports).collect::<Result<Vec<_>>>()?.concat().into_iter().map(as_set),
                );
                return Ok(());
            }
            "VOLUME" => {
                let expand = |list: Vec<String>| list.iter().map(|path| scope.expand(path)).collect();
                self.extend(
                    "Volumes",
                    instruction.list().map_or_else(|| scope.words(text), expand)?.into_iter().map(as_set),
                );
                return Ok(());
            }
            keyword => {
                ensure!(keyword == "MAINTAINER", "{keyword} isn't supported");
                return Ok(());
            }
        };
        self.config.insert(field.to_owned(), value);
        Ok(())
    }
}
