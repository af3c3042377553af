//! The JSON Schemas of events and of the API, made from their types.

use schemars::{JsonSchema, SchemaGenerator};
use serde_json::{Map, Value, json};

use super::{Line, Notice, Operation};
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

/// The API's schema, as it is being put together.
#[doc(hidden)]
#[derive(Default)]
pub struct ApiSchema {
    types: SchemaGenerator,
    operations: Map<String, Value>,
}

impl ApiSchema {
    pub fn add<O: Operation<Reply: JsonSchema> + JsonSchema>(&mut self) -> &mut Self {
        let (request, result) = (self.types.subschema_for::<O>(), self.types.subschema_for::<O::Reply>());
        self.operations.insert(O::ROUTE.to_owned(), json!({ "request": request, "result": result }));
        self
    }

    /// Adds a type that no route names.
    pub fn define<T: JsonSchema>(&mut self) {
        self.types.subschema_for::<T>();
    }
}

/// The schema of the routes in this module. `coppice schema api` also has those of sessions.
pub fn api_schema() -> Value {
    api_schema_with(|_| {})
}

#[doc(hidden)]
pub fn api_schema_with(add_more: impl FnOnce(&mut ApiSchema)) -> Value {
    let mut schema = ApiSchema::default();
    super::add_routes(&mut schema);
    let line = schema.types.subschema_for::<Line<Value>>();
    add_more(&mut schema);
    let about = "A line of the answer to `POST /v1/ROUTE`. `operations` has each route's request, and the result in its last line.";
    let ApiSchema { types, operations } = schema;
    finish(types, json!({ "title": "coppice API", "description": about, "allOf": [line], "operations": operations }))
}
