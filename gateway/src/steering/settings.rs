//! Top-level fields of a request, such as `temperature`, that its agent didn't choose.

use std::collections::BTreeMap;

use coppice_protocols::layout::Layout;
use serde_json::{Value, json};

/// None if there is nothing to set. The other fields keep their values' bytes and their order.
pub fn applied(settings: &BTreeMap<&str, &Value>, body: &[u8]) -> Option<Vec<u8>> {
    let layout = (!settings.is_empty()).then(|| Layout::of(body)).filter(|layout| !layout.fields.is_empty())?;
    let mut kept: Vec<_> = layout.fields.iter().filter(|(name, _)| !settings.contains_key(&***name)).collect();
    kept.sort_by_key(|(_, value)| layout.span(value).start);
    let kept = kept.into_iter().map(|(name, value)| format!("{}:{value}", json!(name)));
    let set =
        settings.iter().filter(|(_, value)| !value.is_null()).map(|(name, value)| format!("{}:{value}", json!(name)));
    Some(format!("{{{}}}", Vec::from_iter(kept.chain(set)).join(",")).into())
}
