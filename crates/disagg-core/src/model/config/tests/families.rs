//! Each family's rules and defaults.

use super::{assert_reads, small};

#[track_caller]
fn check(cases: &[(&str, &str, &str)]) {
    for (model_type, keys, expected) in cases {
        assert_reads(&small(model_type, keys), expected);
    }
}

#[test]
fn absent_heads_take_the_class_default_and_null_ones_are_derived() {
    check(&[
        ("llama", "", "4 * 8x16"),
        ("llama", r#""num_key_value_heads": 2, "head_dim": 32"#, "4 * 2x32"),
        ("mixtral", r#""num_attention_heads": 16"#, "4 * 8x8"),
        ("mixtral", r#""num_attention_heads": 16, "num_key_value_heads": null"#, "4 * 16x8"),
        ("qwen3", r#""num_key_value_heads": 2"#, "4 * 2x128"),
        ("qwen3_moe", "", "4 * 4x16"),
        ("qwen2_vl", r#""head_dim": 32"#, "4 * 8x16"),
        ("gemma", r#""num_key_value_heads": 1"#, "4 * 1x256"),
        ("phi", r#""partial_rotary_factor": 0.5"#, "4 * 8x16"),
    ]);
    assert_reads(r#"{"model_type": "gpt2", "n_layer": 2, "n_head": 4, "n_embd": 32}"#, "2 * 4x8");
}

#[test]
fn windows_follow_the_list_or_else_the_familys_rule() {
    const LIST: &str = r#""sliding_window": 9,
        "layer_types": ["full_attention", "sliding_attention", "sliding_attention", "full_attention"]"#;
    check(&[
        ("llama", r#""sliding_window": 9"#, "4 * 8x16"),
        ("llama4_text", r#""attention_chunk_size": 9"#, "3 * 8x128%9 | 8x128"),
        ("llama4_text", r#""no_rope_layers": []"#, "3 * 8x128%8192 | 8x128"),
        ("llama4_text", r#""no_rope_layers": [0, 1, 1, 1]"#, "8x128 | 3 * 8x128%8192"),
        ("llama4_text", r#""attention_chunk_size": null"#, "4 * 8x128"),
        ("cohere2", r#""sliding_window_pattern": 2"#, "8x16/4096 | 8x16 | 8x16/4096 | 8x16"),
        ("cwm", "", "8x128 | 3 * 8x128/8192"),
        (
            "exaone4",
            &format!(r#"{LIST}, "sliding_window_pattern": "GLLG", "num_key_value_heads": 8"#),
            "8x16 | 2 * 8x16/9 | 8x16",
        ),
        ("mistral", "", "4 * 8x16/4096"),
        ("mistral", r#""sliding_window": null"#, "4 * 8x16"),
        ("mistral", LIST, "8x16 | 2 * 8x16/9 | 8x16"),
        ("phi3", r#""sliding_window": 9"#, "4 * 8x16/9"),
        ("gpt_oss", "", "8x64/128 | 8x64 | 8x64/128 | 8x64"),
        ("gpt_oss", LIST, "8x64 | 2 * 8x64/9 | 8x64"),
        ("gemma2", "", "4x256/4096 | 4x256 | 4x256/4096 | 4x256"),
        ("gemma3_text", r#""num_hidden_layers": 7"#, "5 * 4x256/4096 | 4x256 | 4x256/4096"),
        ("gemma3_text", r#""sliding_window_pattern": 4"#, "3 * 4x256/4096 | 4x256"),
    ]);
}

#[test]
fn qwens_window_needs_its_switch() {
    for (model_type, expected) in [
        ("qwen2", "3 * 2x16 | 2x16/9"),
        ("qwen2_5_vl", "3 * 2x16 | 2x16/9"),
        ("qwen2_moe", "2x16/9 | 2x16 | 2x16/9 | 2x16"),
        ("qwen3_moe", "4 * 2x16/9"),
    ] {
        let keys = r#""num_key_value_heads": 2, "sliding_window": 9, "max_window_layers": 3"#;
        assert_reads(&small(model_type, keys), "4 * 2x16");
        assert_reads(&small(model_type, &format!(r#"{keys}, "use_sliding_window": true"#)), expected);
    }
    check(&[("qwen2_moe", r#""num_key_value_heads": 2, "sliding_window": 0"#, "4 * 2x16")]);
}

#[test]
fn later_gemmas_share_caches_and_widen_their_full_layers() {
    const GLOBAL: &str =
        r#""attention_k_eq_v": true, "num_global_key_value_heads": 1, "global_head_dim": 64"#;
    check(&[
        ("gemma3n_text", r#""num_hidden_layers": 20"#, "4 * 2x256/512 | 2x256 | 15 * -"),
        ("gemma4_text", r#""num_global_key_value_heads": 1"#, "3 * 4x256/512 | 4x512"),
        ("gemma4_text", GLOBAL, "3 * 4x256/512 | 1x64"),
        ("gemma4_text", r#""per_layer_config": {"03": {"head_dim": 32}}"#, "3 * 4x256/512 | 4x32"),
        (
            "gemma4_text",
            r#""num_hidden_layers": 8, "num_kv_shared_layers": 2"#,
            "5 * 4x256/512 | 4x512 | 2 * -",
        ),
    ]);
}

#[test]
fn falcons_kv_heads_depend_on_its_architecture() {
    check(&[
        ("falcon", r#""num_kv_heads": 8"#, "4 * 1x16"),
        ("falcon", r#""multi_query": false"#, "4 * 8x16"),
        ("falcon", r#""new_decoder_architecture": true, "multi_query": true, "num_kv_heads": 2"#, "4 * 2x16"),
        ("falcon", r#""n_embed": 64"#, "4 * 1x8"),
    ]);
    let first =
        r#"{"model_type": "RefinedWeb", "n_layer": 2, "n_head": 8, "n_head_kv": 2, "hidden_size": 64}"#;
    assert_reads(first, "2 * 2x8");
}

#[test]
fn latent_attention_keeps_one_vector_and_perhaps_an_index_key() {
    const BOTH: &str = "latent 1x40 index_key 1x16";
    for (model_type, keys, expected) in [
        ("deepseek_v2", r#""num_key_value_heads": 8"#, "4 * latent 1x40".to_owned()),
        ("kimi_k2", r#""num_nextn_predict_layers": 1"#, "4 * latent 1x40".to_owned()),
        ("deepseek_v32", r#""index_n_heads": 64, "index_topk": 9"#, format!("4 * {BOTH}")),
        ("mistral_large4_text", r#""index_topk_freq": 2"#, format!("2 * {BOTH} | latent 1x40 | {BOTH}")),
        (
            "mistral_large4_text",
            r#""index_topk_pattern": "FSFS", "kv_source_layers": [0, 1, 1, 1]"#,
            format!("{BOTH} | latent 1x40 | index_key 1x16 | -"),
        ),
    ] {
        let keys = format!(r#""kv_lora_rank": 32, "qk_rope_head_dim": 8, "index_head_dim": 16, {keys}"#);
        assert_reads(&small(model_type, &keys), &expected);
    }
}

#[test]
fn recurrent_layers_keep_a_state_and_each_convolution_section() {
    const MAMBA: &str = "ssm_state [4x50] conv_x [4x15] conv_b [2x30] conv_c [2x30]";
    let nemotron = |layout| {
        format!(
            r#"{layout}, "attention_head_dim": 32, "mamba_num_heads": 4, "mamba_head_dim": 5, "n_groups": 2,
                "ssm_state_size": 10, "conv_kernel": 4"#
        )
    };
    let hybrid = format!("{MAMBA} | - | 8x32 | -");
    check(&[
        ("nemotron_h", &nemotron(r#""hybrid_override_pattern": "M-*E""#), &hybrid),
        (
            "nemotron_h",
            &nemotron(r#""layers_block_type": ["mamba", "mlp", "full_attention", "moe"]"#),
            &hybrid,
        ),
        (
            "falcon_h1",
            r#""mamba_d_ssm": 20, "mamba_n_heads": 4, "mamba_d_head": "auto", "mamba_n_groups": 2,
               "mamba_d_state": 10, "mamba_d_conv": 4"#,
            &format!("4 * 8x16 {MAMBA}"),
        ),
        (
            "falcon_mamba",
            r#""expand": 16, "intermediate_size": 256, "state_size": 16, "conv_kernel": 4"#,
            "4 * ssm_state [256x16] conv_x [256x3]",
        ),
        (
            "qwen3_next",
            r#""linear_num_key_heads": 2, "linear_key_head_dim": 5, "linear_num_value_heads": 4,
               "linear_value_head_dim": 7, "linear_conv_kernel_dim": 4"#,
            "3 * ssm_state [4x35] conv_q [2x15] conv_k [2x15] conv_v [4x21] | 2x256",
        ),
        (
            "recurrent_gemma",
            r#""num_hidden_layers": 3, "num_key_value_heads": 1, "conv1d_width": 4"#,
            "2 * ssm_state [8x16] conv_x [8x48] | 1x16/2048",
        ),
    ]);
}

#[test]
fn layers_may_differ_in_their_heads_and_values() {
    const BLOCK: &str = r#"{"attention": {"n_heads_in_group": 4}}"#;
    let blocks = format!(
        r#""block_configs": [{BLOCK}, {{"attention": {{"no_op": true}}}}, {{"attention": {{"n_heads_in_group": 1}}}}, {BLOCK}]"#
    );
    check(&[
        ("nemotron-nas", &blocks, "2x16 | - | 8x16 | 2x16"),
        (
            "mimo_v2_flash",
            r#""v_head_dim": 128, "sliding_window_size": 8, "hybrid_layer_pattern": [0, 1, 1, 0]"#,
            "4x192 value 4x128 | 2 * 8x192/9 value 8x128/9 | 4x192 value 4x128",
        ),
        (
            "minimax_m3",
            r#""sparse_attention_config": {"sparse_attention_freq": [0, 1, 1, 1], "sparse_index_dim": 32}"#,
            "4x128 | 3 * 4x128 index_key 1x32",
        ),
    ]);
}

#[test]
fn a_hybrid_may_have_latent_attention_or_only_a_convolution() {
    check(&[
        (
            "kimi_linear",
            r#""kv_lora_rank": 32, "qk_rope_head_dim": 8, "linear_attn_config":
               {"full_attn_layers": [4], "num_heads": 2, "head_dim": 5, "short_conv_kernel_size": 4}"#,
            "3 * ssm_state [2x25] conv_q [2x15] conv_k [2x15] conv_v [2x15] | latent 1x40",
        ),
        ("lfm2", r#""full_attn_idxs": [2, 3], "conv_L_cache": 3"#, "2 * conv_x [128x2] | 2 * 8x16"),
    ]);
}

#[test]
fn a_nested_text_model_takes_its_class_defaults() {
    for (outer, inner, expected) in [
        ("llava", r#"{"vocab_size": 32064}"#, "32 * 32x128"),
        ("llava_next", r#"{"model_type": "mistral", "sliding_window": null}"#, "32 * 8x128"),
        ("gemma3", r#"{"num_hidden_layers": 6, "sliding_window": 1024}"#, "5 * 4x256/1024 | 4x256"),
        ("qwen2_vl", r#"{"model_type": "qwen2_vl", "num_hidden_layers": 2}"#, "2 * 8x128"),
        ("kimi_k25", r#"{"model_type": "kimi_k2"}"#, "61 * latent 1x576"),
        ("novel_vlm", &small("llama", ""), "4 * 8x16"),
    ] {
        // The outer sizes are decoys, as is the vision tower.
        let keys = format!(r#""vision_config": {{"num_hidden_layers": 3}}, "text_config": {inner}"#);
        assert_reads(&small(outer, &keys), expected);
    }
    check(&[
        ("internvl_chat", &format!(r#""llm_config": {}"#, small("llama", "")), "4 * 8x16"),
        ("qwen2_5_omni", r#""thinker_config": {"text_config": {}}"#, "28 * 4x128"),
    ]);
}
