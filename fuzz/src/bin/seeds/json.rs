//! Seeds of the `params` and `config` targets.

use disagg_core::request::RequestParams;

// The crate does not export these tables, so they are cut out of its source.
const BUILT_IN: &str = include_str!("../../../../crates/disagg-core/src/model/config/named.rs");
const FAMILIES: &str = include_str!("../../../../crates/disagg-core/src/model/config/table.rs");

pub fn params() -> Vec<Vec<u8>> {
    let mut full = RequestParams::default().with_id(u64::MAX).with_tag("lora-7").generation_first();
    full.ctx_info_endpoint = Some("[::1]:7400".into());
    let upstreams =
        r#"{"ctx_request_id": 7, "ctx_info_endpoint": ["a:1"], "schedule_style": "context_first"}"#;
    [&full.to_json(), upstreams].into_iter().flat_map(with_large_numbers).collect()
}

/// The built-in shapes, and each family with its defaults, inside a multimodal model.
pub fn configs() -> Vec<Vec<u8>> {
    let built_in = between(BUILT_IN, "r#\"{", '}').map(|keys| format!("{{{keys}}}"));
    let families = between(FAMILIES, "row(\"", '"').map(|family| {
        let keys = r#""num_hidden_layers": 2, "hybrid_override_pattern": "M*", "num_kv_shared_layers": 1"#;
        format!(r#"{{"model_type": "llava", "text_config": {{"model_type": "{family}", {keys}}}}}"#)
    });
    built_in.flat_map(|config| with_large_numbers(&config)).chain(families.map(String::into_bytes)).collect()
}

/// The text, and a copy for each value made large. Mutation seldom does that without breaking the JSON.
fn with_large_numbers(text: &str) -> Vec<Vec<u8>> {
    let mut seeds = vec![text.into()];
    for (colon, _) in text.match_indices("\":") {
        let (before, value) = text.split_at(colon + 2);
        if value.trim_start().starts_with(|first: char| first.is_ascii_digit()) {
            let after = value.trim_start().trim_start_matches(|digit: char| digit.is_ascii_digit());
            seeds.extend(
                [4096, 1 << 16, 1 << 31, u32::MAX].map(|large| format!("{before}{large}{after}").into()),
            );
        }
    }
    seeds
}

fn between(text: &'static str, open: &'static str, close: char) -> impl Iterator<Item = &'static str> {
    assert!(text.contains(open), "the table has changed its form");
    text.split(open).skip(1).filter_map(move |rest| rest.split(close).next())
}
