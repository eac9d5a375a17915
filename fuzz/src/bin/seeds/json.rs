//! Seeds of the `params` and `config` targets.

use disagg_core::request::RequestParams;

// The crate does not export these tables, so they are cut out of its source.
const BUILT_IN: &str = include_str!("../../../../crates/disagg-core/src/model/config/named.rs");
const FAMILIES: &str = include_str!("../../../../crates/disagg-core/src/model/config/family.rs");

pub fn params() -> Vec<Vec<u8>> {
    let mut full = RequestParams::default().with_id(u64::MAX).with_tag("lora-7").generation_first();
    full.ctx_info_endpoint = Some("[::1]:7400".into());
    let upstreams =
        r#"{"ctx_request_id": 7, "ctx_info_endpoint": ["a:1"], "schedule_style": "context_first"}"#;
    vec![full.to_json().into(), RequestParams::default().to_json().into(), upstreams.into()]
}

/// The built-in shapes, and each family with its defaults, inside a multimodal model.
pub fn configs() -> Vec<Vec<u8>> {
    let built_in = between(BUILT_IN, "r#\"{", '}').map(|keys| format!("{{{keys}}}"));
    let families = between(FAMILIES, "row(\"", '"').map(|family| {
        let keys = r#""num_hidden_layers": 2, "hybrid_override_pattern": "M*", "num_kv_shared_layers": 1"#;
        format!(r#"{{"model_type": "llava", "text_config": {{"model_type": "{family}", {keys}}}}}"#)
    });
    built_in.chain(families).map(String::into_bytes).collect()
}

fn between(text: &'static str, open: &'static str, close: char) -> impl Iterator<Item = &'static str> {
    assert!(text.contains(open), "the table has changed its form");
    text.split(open).skip(1).filter_map(move |rest| rest.split(close).next())
}
