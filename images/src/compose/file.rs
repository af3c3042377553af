//! Reads compose files: fills their variables in, and merges them into one description of each service.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};

use crate::build::words::Scope;

const MAX_BYTES: u64 = 16 << 20;

fn text_of(path: &Path) -> Result<String> {
    let found = path.metadata()?;
    ensure!(found.is_file(), "it is no file");
    ensure!(found.len() <= MAX_BYTES, "it is larger than {} MiB", MAX_BYTES >> 20);
    Ok(std::fs::read_to_string(path)?.trim_start_matches('\u{feff}').replace("\r\n", "\n"))
}

/// The variables of a file such as `.env`, whose values may use those that are `known`.
pub fn variables_in(path: &Path, known: &BTreeMap<String, String>) -> Result<BTreeMap<String, String>> {
    let (mut found, mut scope) = (BTreeMap::new(), Scope { variables: known.clone(), escape: '\\' });
    for (number, line) in (1..).zip(text_of(path)?.lines().map(str::trim)).filter(|(_, line)| !line.starts_with('#')) {
        let Some((name, value)) = line.strip_prefix("export ").unwrap_or(line).split_once('=') else { continue };
        let value = match value.trim_start() {
            quoted if quoted.starts_with(['\'', '"']) => scope.expand(crate::build::words::split(quoted, '\\')[0]),
            plain => scope.interpolate(plain.split(" #").next().unwrap_or_default().trim_end()),
        };
        let value = value.with_context(|| format!("line {number}"))?;
        scope.variables.entry(name.trim().to_owned()).or_insert_with(|| value.clone());
        found.insert(name.trim().to_owned(), value);
    }
    Ok(found)
}

fn interpolate(value: &mut Value, scope: &Scope) -> Result<()> {
    match value {
        Value::String(text) => *text = scope.interpolate(text).with_context(|| format!("{text:?}"))?,
        Value::Array(items) => items.iter_mut().try_for_each(|item| interpolate(item, scope))?,
        Value::Object(fields) => fields.values_mut().try_for_each(|field| interpolate(field, scope))?,
        _ => {}
    }
    Ok(())
}

/// Turns a list into the map that it stands for. An item without one of `separators` gets `bare`.
fn as_map(value: Option<&mut Value>, separators: &[char], bare: &Value) {
    if let Some(value) = value
        && let Some(items) = value.as_array()
    {
        let pair = |item: &Value| {
            let item = item.as_str().map_or_else(|| item.to_string(), str::to_owned);
            item.split_once(separators)
                .map_or((item.clone(), bare.clone()), |(name, value)| (name.into(), value.into()))
        };
        *value = Value::Object(items.iter().map(pair).collect());
    }
}

/// Gives each field that has several forms the one that can be merged.
fn normalize(service: &mut Map<String, Value>) {
    if let Some(build) = service.get_mut("build") {
        if build.is_string() {
            *build = json!({ "context": build });
        }
        as_map(build.get_mut("args"), &['='], &Value::Null);
    }
    as_map(service.get_mut("environment"), &['='], &Value::Null);
    as_map(service.get_mut("extra_hosts"), &['=', ':'], &Value::Null);
    as_map(service.get_mut("depends_on"), &[], &json!({}));
    as_map(service.get_mut("networks"), &[], &Value::Null);
    for list in ["env_file", "tmpfs"] {
        if let Some(only) = service.get_mut(list).filter(|value| value.is_string()) {
            *only = json!([only]);
        }
    }
}

fn merge(all: &mut Value, more: Value, key: &str) {
    match (all, more) {
        (Value::Object(all), Value::Object(more)) => {
            more.into_iter().for_each(|(key, value)| merge(all.entry(&key).or_insert(Value::Null), value, &key))
        }
        (Value::Array(all), Value::Array(more)) if !["command", "entrypoint", "test"].contains(&key) => {
            all.extend(more)
        }
        (all, more) => *all = more,
    }
}

fn read_one(path: &Path, scope: &Scope) -> Result<Value> {
    let options = serde_saphyr::options! { strict_booleans: true, leading_zero_numbers_as_strings: true, reject_unsupported_tags: true };
    let mut document: Value = serde_saphyr::from_str_with_options(&text_of(path)?, options)?;
    interpolate(&mut document, scope)?;
    for (key, value) in document.as_object_mut().context("it is no map")? {
        let entries = value.as_object_mut().into_iter().flatten();
        match &**key {
            "services" => entries.filter_map(|(_, service)| service.as_object_mut()).for_each(normalize),
            "volumes" | "networks" => {
                for (name, settings) in entries {
                    let is_odd = |field: &&str| settings.get(field).is_some_and(|value| *value != json!(false));
                    if let Some(field) = ["external", "internal", "driver_opts"].into_iter().find(is_odd) {
                        bail!("{key}.{name}.{field} isn't supported");
                    }
                }
            }
            _ => ensure!(["version", "name"].contains(&&**key) || key.starts_with("x-"), "{key} isn't supported"),
        }
    }
    Ok(document)
}

/// The services by name. A later file adds to the earlier ones.
pub fn read(paths: &[PathBuf], variables: &BTreeMap<String, String>) -> Result<Map<String, Value>> {
    let (mut all, scope) = (json!({}), Scope { variables: variables.clone(), escape: '\\' });
    for path in paths {
        merge(&mut all, read_one(path, &scope).with_context(|| path.display().to_string())?, "");
    }
    Ok(all["services"].as_object().cloned().unwrap_or_default())
}
