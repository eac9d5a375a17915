//! Configs from which the cache cannot be known, and what the refusal says.

use super::{assert_refused, small};

#[test]
fn a_missing_size_is_named_and_never_defaulted() {
    for (config, key) in [
        ("{}", "model_type"),
        (r#"{"model_type": "llama", "num_attention_heads": 8, "hidden_size": 128}"#, "num_hidden_layers"),
        (r#"{"model_type": "llama", "num_hidden_layers": 4, "hidden_size": 128}"#, "num_attention_heads"),
        (r#"{"model_type": "llama", "num_hidden_layers": 4, "num_attention_heads": 8}"#, "hidden_size"),
        (r#"{"model_type": "gpt2", "n_head": 4, "n_embd": 32}"#, "n_layer"),
        (r#"{"model_type": "qwen2_vl"}"#, "num_hidden_layers"),
        (r#"{"model_type": "gemma3"}"#, "text_config"),
        (r#"{"model_type": "novel_vlm", "text_config": {}}"#, "text_config.model_type"),
        (
            r#"{"model_type": "novel_vlm", "text_config": {"model_type": "llama"}}"#,
            "text_config.num_hidden_layers",
        ),
        (&small("deepseek_v3", ""), "kv_lora_rank"),
        (&small("nemotron_h", ""), "hybrid_override_pattern"),
        (&small("qwen3_next", ""), "linear_num_key_heads"),
        // The class's 32 KV heads cannot be right for eight query heads.
        (&small("qwen2", ""), "num_key_value_heads"),
    ] {
        assert_refused(config, &format!("`{key}` is missing"));
    }
}

#[test]
fn a_cache_that_cannot_be_described_exactly_points_to_model_new() {
    for (model_type, keys, expected) in [
        ("rwkv", "", r#"`model_type` is "rwkv": this type is unknown"#),
        ("llava", r#""text_config": {"model_type": "rwkv"}"#, r#"`text_config.model_type` is "rwkv""#),
        ("mllama", r#""text_config": {}"#, "cross-attention"),
        ("gpt2", r#""add_cross_attention": true"#, "cross-attention"),
        ("qwen4_text", "", "compresses"),
        ("llama", r#""num_hidden_layers": 1, "layer_types": ["conv"]"#, r#"no "conv" layer"#),
        ("llama", r#""per_layer_config": {"1": {"head_dim": 8}}"#, "`per_layer_config`"),
        ("gemma4_text", r#""per_layer_config": {"1": {"skip": ["attention"]}}"#, "`per_layer_config.1.skip`"),
        ("nemotron_h", r#""hybrid_override_pattern": "M-*?""#, r#"no "?" layer"#),
    ] {
        assert_refused(&small(model_type, keys), expected);
        assert_refused(&small(model_type, keys), "`Model::new`");
    }
}

#[test]
fn keys_that_contradict_each_other_are_refused() {
    for (model_type, keys, expected) in [
        ("llama", r#""hidden_size": 100"#, "`hidden_size` is 100: 8 heads do not divide 100"),
        ("llama", r#""num_key_value_heads": 3"#, "8 query heads cannot share 3 KV heads"),
        ("gpt_oss", r#""layer_types": ["full_attention"]"#, "has 1 entries, but the model has 4 layers"),
        ("gemma2", r#""sliding_window": null"#, "`sliding_window` is null"),
        ("qwen2", r#""num_hidden_layers": 1, "layer_types": ["sliding_attention"]"#, "`use_sliding_window`"),
        ("gemma3n_text", r#""num_kv_shared_layers": 4"#, "none has a cache"),
        ("gemma3_text", r#""use_bidirectional_attention": true"#, "no cache to hand over"),
        ("deepseek_v3", r#""index_topk": 2048"#, "deepseek_v32"),
        ("mistral_large4_text", r#""kv_source_layers": [0, 9, 2, 3]"#, "only from an earlier one"),
        ("nemotron_h", r#""hybrid_override_pattern": "M*""#, "`hybrid_override_pattern` has 2 layers"),
    ] {
        assert_refused(&small(model_type, keys), expected);
    }
}

#[test]
fn a_number_out_of_range_is_quoted_with_its_key() {
    for key in
        ["num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim", "sliding_window"]
    {
        for value in ["0", "-1", "2.5", "1e9", "4294967296", "NaN", "Infinity", "true", r#""8""#, "[8]"] {
            assert_refused(
                &small("mistral", &format!(r#""{key}": {value}"#)),
                &format!("`{key}` is {value}:"),
            );
        }
    }
    assert_refused(&small("llama", r#""num_hidden_layers": 4000000000"#), "from 1 to 4096");
    assert_refused(
        &small("deepseek_v3", r#""kv_lora_rank": 4294967295, "qk_rope_head_dim": 1"#),
        "overflows",
    );
    let state = r#"{"linear_key_head_dim": 65536, "linear_value_head_dim": 65536}"#;
    assert_refused(&small("qwen3_5", &format!(r#""text_config": {state}"#)), "too large");
}

#[test]
fn a_file_that_is_no_config_is_refused() {
    let keys: String = (0..9000).map(|key| format!(r#""{key}": 0,"#)).collect();
    for (config, expected) in [
        (String::new(), "not valid JSON"),
        ("{\n\"model_type\": \"llama\",".to_owned(), "line 2"),
        (small("llama", "") + "}", "not valid JSON"),
        ("version https://git-lfs".to_owned(), "not a JSON object: version https"),
        (format!(r#"{{"a": {}"#, "[".repeat(1 << 20)), "recursion limit"),
        (format!("{{{keys}"), "at most 8192 keys"),
        (" ".repeat(17 << 20), "at most 16 MiB"),
    ] {
        assert_refused(&config, expected);
    }
}
