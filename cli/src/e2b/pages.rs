//! Lists that come a page at a time.

use std::collections::BTreeMap;

use axum::http::{HeaderValue, StatusCode};
use axum::response::Response;
use jiff::Timestamp;
use serde_json::Value;

use super::Reply;
use super::failure::{Failure, json_response};

const USUAL_LIMIT: usize = 100;

/// Each item comes with its time and id. By default the newest are first. A token names the last that was given, so
/// a later page repeats none when more are made.
pub fn page(
    query: &BTreeMap<String, String>,
    items: impl Iterator<Item = (Timestamp, String, Value)>,
) -> Reply<Response> {
    let limit = query.get("limit").map_or(Some(USUAL_LIMIT), |text| text.parse().ok().filter(|limit| *limit > 0));
    let limit = limit.ok_or_else(|| Failure::invalid("the limit must be a number above 0"))?;
    let is_ascending = query.get("order").is_some_and(|order| order == "asc");
    let is_due =
        |key: &String| query.get("nextToken").is_none_or(|last| if is_ascending { key > last } else { key < last });
    let keyed = items.map(|(time, id, item)| (format!("{:020}-{id}", time.as_nanosecond()), item));
    let mut due = Vec::from_iter(keyed.filter(|(key, _)| is_due(key)));
    due.sort_by(|a, b| if is_ascending { a.0.cmp(&b.0) } else { b.0.cmp(&a.0) });
    let next = (due.len() > limit).then(|| HeaderValue::from_str(&due[limit - 1].0).ok()).flatten();
    let mut response = json_response(StatusCode::OK, &due.into_iter().take(limit).map(|(_, item)| item).collect());
    response.headers_mut().extend(next.map(|token| (axum::http::HeaderName::from_static("x-next-token"), token)));
    Ok(response)
}
