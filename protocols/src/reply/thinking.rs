//! What a model thought before it answered, as far as its server shows that. No two protocols keep it in the same place.

use serde_json::Value;

use crate::json::{list, text};

/// Each value is a whole response, an event of a stream, or a message or list of items as the model wrote it.
pub fn thinking_in(values: &[Value]) -> String {
    let of_value = |value: &Value| [of_chat(value), of_messages(value), of_responses(value), of_gemini(value)].concat();
    String::from_iter(values.iter().map(of_value)).trim().to_owned()
}

fn of_chat(value: &Value) -> String {
    let choice = &value["choices"][0];
    // Some servers give both, with the same text.
    let of = |message: &Value| {
        ["reasoning_content", "reasoning"].iter().find_map(|name| Some(message[name].as_str()?.to_owned()))
    };
    [&choice["delta"], &choice["message"], value].into_iter().filter_map(of).collect()
}

fn of_messages(value: &Value) -> String {
    let blocks = list(&value["content"]).iter().chain([&value["content_block"], &value["delta"]]);
    blocks.map(|block| text(&block["thinking"])).collect()
}

fn of_responses(value: &Value) -> String {
    let done = (value["type"] == "response.output_item.done").then_some(&value["item"]);
    let items = list(value).iter().chain(list(&value["output"])).chain(done).filter(|item| item["type"] == "reasoning");
    let parts = items.flat_map(|item| list(&item["summary"]).iter().chain(list(&item["content"])));
    parts.map(|part| format!("{}\n\n", text(&part["text"]))).collect()
}

fn of_gemini(value: &Value) -> String {
    let parts = list(&value["candidates"][0]["content"]["parts"]).iter().chain(list(&value["parts"]));
    parts.filter(|part| part["thought"] == true).map(|part| text(&part["text"])).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::thinking_in;

    #[test]
    fn each_protocols_thinking_is_found_once_and_without_its_answer() {
        let item = json!({ "type": "reasoning", "summary": [{ "text": "Hm, so" }] });
        let delta = |text| json!({ "choices": [{ "delta": { "reasoning": text, "reasoning_content": text, "content": "No" } }] });
        for values in [
            vec![delta("Hm,"), delta(" so")],
            vec![json!({ "choices": [{ "message": { "reasoning_content": null, "reasoning": "Hm, so" } }] })],
            vec![
                json!({ "content": [{ "type": "thinking", "thinking": "Hm, so" }, { "type": "text", "text": "No" }] }),
            ],
            vec![json!({ "content_block": { "thinking": "Hm," } }), json!({ "delta": { "thinking": " so" } })],
            vec![json!({ "output": [item] })],
            vec![json!([item])],
            vec![
                json!({ "type": "response.reasoning_summary_text.delta", "delta": "Hm, so" }),
                json!({ "type": "response.output_item.done", "item": item }),
                json!({ "type": "response.completed", "response": { "output": [item] } }),
            ],
            vec![
                json!({ "candidates": [{ "content": { "parts": [{ "text": "Hm, so", "thought": true }, { "text": "No" }] } }] }),
            ],
        ] {
            assert_eq!(thinking_in(&values), "Hm, so", "{values:?}");
        }
    }
}
