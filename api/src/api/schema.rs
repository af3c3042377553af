//! The JSON Schemas of events and of the API, made from their types.

use schemars::SchemaGenerator;
use serde_json::{Map, Value, json};

use super::{Line, Notice};
use crate::Event;

fn finish(mut all: SchemaGenerator, mut schema: Value) -> Value {
    schema["$schema"] = "https://json-schema.org/draft/2020-12/schema".into();
    schema["$defs"] = all.take_definitions(true).into();
    schema
}

pub fn events_schema() -> Value {
    let mut all = SchemaGenerator::default();
    let (event, _, _) =
        (all.subschema_for::<Event>(), all.subschema_for::<Notice>(), all.subschema_for::<super::Intent>());
    let about = "An event of a step. `Notice` is a line of `watch --json`, and `Intent` the input of a gate or review.";
    finish(all, json!({ "title": "coppice events", "description": about, "allOf": [event] }))
}

pub fn api_schema() -> Value {
    let mut all = SchemaGenerator::default();
    let describe = |(route, request, result)| (String::from(route), json!({ "request": request, "result": result }));
    let operations: Map<_, _> = super::routes(&mut all).into_iter().map(describe).collect();
    let line = all.subschema_for::<Line<Value>>();
    let about = "A line of the answer to `POST /v1/ROUTE`. `operations` has each route's request, and the result in its last line.";
    finish(all, json!({ "title": "coppice API", "description": about, "allOf": [line], "operations": operations }))
}
