//! Token ids and logprobs in a Chat Completions response. vLLM, SGLang and llama-server each have their own places.

use coppice_trace::model::Sampled;
use serde::Deserialize;
use serde_json::Value;

use crate::reply::Complaint;
use crate::reply::body::Body;

/// The field with which vLLM gives token ids, and SGLang too except in a stream.
const RETURN_TOKEN_IDS: &str = "return_token_ids";
/// The fields with which SGLang gives them in a stream.
const IN_SGLEXT: [&str; 2] = ["return_input_ids_in_sglext", "return_output_ids_in_sglext"];

/// Whether some server wants other fields in the place of this setting.
pub fn has_substitutes(setting: &str) -> bool {
    setting == RETURN_TOKEN_IDS
}

/// The setting that a server has rejected, if it wants others in its place, with those.
pub fn substitution(Complaint { words, .. }: &Complaint) -> Option<(&'static str, &'static [&'static str])> {
    (words.contains(RETURN_TOKEN_IDS) && words.contains("stream")).then_some((RETURN_TOKEN_IDS, &IN_SGLEXT))
}

fn ids(places: [&Value; 2]) -> Option<Vec<u32>> {
    places.into_iter().find_map(|list| Vec::deserialize(list).ok())
}

fn entropy(token: &Value) -> f64 {
    let listed = token["top_logprobs"]
        .as_array()
        .filter(|all| !all.is_empty())
        .map_or(std::slice::from_ref(token), Vec::as_slice);
    let mut chances: Vec<_> = listed.iter().filter_map(|each| each["logprob"].as_f64()).map(f64::exp).collect();
    chances.push(1.0 - chances.iter().sum::<f64>());
    chances.into_iter().filter(|chance| *chance > 0.0).map(|chance| -chance * chance.ln()).sum()
}

pub fn sampled(body: &[u8]) -> Sampled {
    let (mut sampled, mut entropies, mut has_stopped, mut is_llamas_stream) =
        (Sampled::default(), Vec::new(), false, false);
    for chunk in Body::parse(body).values {
        let mut choices = chunk["choices"].as_array().into_iter().flatten();
        let choice = choices.find(|choice| choice["index"].as_u64().unwrap_or(0) == 0).unwrap_or(&Value::Null);
        if let Some(prompt) =
            ids([&chunk["prompt_token_ids"], &choice["prompt_token_ids"]]).filter(|ids| !ids.is_empty())
        {
            sampled.prompt_ids = prompt;
        }
        let tokens = choice["logprobs"]["content"].as_array().map_or(&[][..], Vec::as_slice);
        let inline = || tokens.iter().filter_map(|token| u32::deserialize(&token["id"]).ok()).collect();
        sampled
            .completion_ids
            .extend(ids([&choice["token_ids"], &choice["response_token_ids"]]).unwrap_or_else(inline));
        // SGLang's come once, at the end.
        let sglext = &chunk["sglext"];
        sampled.prompt_ids = Vec::deserialize(&sglext["input_ids"]).unwrap_or(sampled.prompt_ids);
        sampled.completion_ids = Vec::deserialize(&sglext["output_ids"][0]).unwrap_or(sampled.completion_ids);
        sampled.logprobs.extend(tokens.iter().filter_map(|token| token["logprob"].as_f64()));
        entropies.extend(tokens.iter().map(entropy));

        let word = |value: &Value| value.as_str().filter(|word| !word.is_empty()).map(str::to_owned);
        sampled.model = word(&chunk["model"]).or(sampled.model);
        // SGLang's, which is "default" until a trainer names one.
        sampled.weights = word(&chunk["metadata"]["weight_version"]).filter(|it| it != "default").or(sampled.weights);

        has_stopped |= choice["finish_reason"] == "stop";
        is_llamas_stream |= chunk["timings"].is_object() && chunk["object"] == "chat.completion.chunk";
        // A stream of llama-server's has its counts only among its timings.
        let (usage, timed) = (&chunk["usage"], |name: &str| chunk["timings"][name].as_u64());
        let prompt = usage["prompt_tokens"].as_u64().or_else(|| timed("cache_n")?.checked_add(timed("prompt_n")?));
        sampled.prompt_count = prompt.or(sampled.prompt_count);
        sampled.completion_count =
            usage["completion_tokens"].as_u64().or(timed("predicted_n")).or(sampled.completion_count);
    }
    // It counts the token that ended the answer, and has no chunk for it.
    let listed = sampled.completion_ids.len() as u64;
    if is_llamas_stream && has_stopped && sampled.completion_count == Some(listed + 1) {
        sampled.completion_count = Some(listed);
    }
    sampled.entropy = (!entropies.is_empty()).then(|| entropies.iter().sum::<f64>() / entropies.len() as f64);
    sampled
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    #[test]
    fn each_servers_places_give_the_same_tokens() {
        let half = 0.5f64.ln();
        let token = |id: Option<u32>| json!({ "id": id, "logprob": half, "top_logprobs": [{ "logprob": half }] });
        let (usage, both) =
            (json!({ "prompt_tokens": 2, "completion_tokens": 2 }), json!({ "content": [token(None), token(None)] }));
        let piece =
            |id| json!({ "choices": [{ "index": 0, "token_ids": [id], "logprobs": { "content": [token(None)] } }] });
        let stream =
            |chunks: &[serde_json::Value]| chunks.iter().map(|chunk| format!("data: {chunk}\n\n")).collect::<String>();
        let vllm = json!({ "prompt_token_ids": [1, 2], "choices": [{ "token_ids": [3, 4], "logprobs": both }], "usage": usage });
        let sglang = json!({ "choices": [{ "prompt_token_ids": [1, 2], "response_token_ids": [3, 4], "logprobs": both }], "usage": usage });
        let streamed = stream(&[json!({ "prompt_token_ids": [1, 2] }), piece(3), piece(4), json!({ "usage": usage })]);
        let llama = stream(&[
            json!({ "choices": [{ "logprobs": { "content": [token(Some(3)), token(Some(4))] } }] }),
            json!({ "object": "chat.completion.chunk", "choices": [{ "finish_reason": "stop" }], "timings": { "cache_n": 1, "prompt_n": 1, "predicted_n": 3 } }),
        ]);
        let sglext = stream(&[
            json!({ "choices": [{ "logprobs": both }] }),
            json!({ "choices": [], "sglext": { "input_ids": [1, 2], "output_ids": [[3, 4]] } }),
            json!({ "usage": usage }),
        ]);
        let with_prompts = [vllm.to_string(), sglang.to_string(), streamed, sglext].map(|body| (body, &[1, 2][..]));
        for (body, prompt) in with_prompts.into_iter().chain([(llama, &[][..])]) {
            let read = super::sampled(body.as_bytes());
            assert_eq!(
                (&*read.prompt_ids, &*read.completion_ids, &*read.logprobs),
                (prompt, &[3, 4][..], &[half; 2][..])
            );
            assert_eq!((read.prompt_count, read.completion_count), (Some(2), Some(2)));
            assert!((read.entropy.unwrap() + half).abs() < 1e-9);
        }
    }
}
