use serde_json::{Value, json};

use crate::command;

fn plan(flags: &str) -> Value {
    crate::json(&mut command(&format!("plan {flags}")))
}

fn pairs(plan: &Value) -> Vec<[u64; 4]> {
    let pair = |pair: &Value| ["ctx", "gen", "bytes", "fragments"].map(|key| pair[key].as_u64().unwrap());
    plan["pairs"].as_array().unwrap().iter().map(pair).collect()
}

#[test]
fn the_standard_workloads_have_their_fragment_sizes() {
    for (flags, fragment) in [
        ("--gen tp1 --layout v2 --block-tokens 32", 4 << 20),
        ("--gen tp1 --layout layers --block-tokens 16", 32 << 10),
        ("--gen tp4 --layout layers --block-tokens 16", 8 << 10),
        ("--gen tp4 --layout layers-nhd --block-tokens 16", 512),
    ] {
        let plan = plan(&format!("--tokens 8192 {flags}"));
        assert_eq!(plan["bytes"], 1 << 30);
        assert!(
            pairs(&plan).iter().all(|[.., bytes, fragments]| *bytes == fragments * fragment),
            "{flags}: {plan}"
        );
    }
}

#[test]
fn a_transpose_moves_rows_that_join_only_where_two_buffers_meet() {
    let plan = plan("--tokens 32 --gen tp1 --layout v2 --gen-layout v2-nhd");
    assert_eq!(pairs(&plan), [[0, 0, 4 << 20, 64 * 8 * 32 - 63]]);
}

#[test]
fn the_default_is_two_stages_of_two_ranks_to_four() {
    let plan = plan("");
    let ranks: Vec<_> = pairs(&plan).iter().map(|pair| (pair[0], pair[1])).collect();
    assert_eq!(ranks, [(0, 0), (0, 1), (1, 2), (1, 3), (2, 0), (2, 1), (3, 2), (3, 3)]);
    assert_eq!((&plan["bytes"], &plan["bytes_per_token"]), (&json!(256 << 20), &json!(131_072)));
    assert_eq!(plan["time_ms"], f64::from(64 << 20) / 50e6);
}

#[test]
fn bytes_are_whole_generation_blocks_with_replicas_scales_and_state() {
    for (flags, bytes) in [
        ("--gen tp1 --tokens 33", 64 * 131_072_u64),
        ("--gen tp1 --tokens 33 --gen-block-tokens 7", 35 * 131_072),
        ("--gen tp1 --tokens 100 --cached-tokens 95", 64 * 131_072),
        ("--gen tp1 --tokens 64 --cached-tokens 64", 0),
        ("--gen tp16 --tokens 32", 2 * 32 * 131_072),
        ("--gen dp4 --ctx dp2 --tokens 32", 32 * 131_072),
        ("--gen tp2cp3 --ctx cp2 --tokens 320 --gen-block-tokens 20", 320 * 131_072),
        ("--gen tp1 --tokens 32 --dtype nvfp4", 32 * 65_536 * 9 / 16),
        ("--gen tp2 --tokens 32 --model smollm2-135m", 32 * 23_040),
        ("--gen tp4 --ctx tp2 --tokens 32 --model deepseek-v3", 4 * 32 * 70_272),
        ("--gen tp2 --tokens 32 --layers 3 --kv-heads 2 --head-size 8", 32 * 3 * 2 * 2 * 8 * 2),
        ("--gen tp1 --tokens 320 --layers 3 --latent 40 --window 33", 32 * 3 * 40 * 2),
        ("--gen tp1 --tokens 8192 --model gpt-oss-20b", 204_472_320),
        ("--gen tp1 --tokens 8192 --model gemma-3-27b", 1_107_296_256),
        ("--gen tp4 --tokens 32 --model nemotron-h-56b", 32 * 40_960 + 459_620_352),
        ("--gen tp2 --ctx pp3 --tokens 32 --model qwen3-next-80b", 32 * 24_576 + 39_518_208),
        ("--gen tp1 --tokens 32 --model qwen3-next-80b --dtype fp8", 32 * 12_288 + 39_518_208),
        // Its 36 states of 32 x 128 x 128 take two more bytes a value.
        (
            "--gen tp1 --tokens 32 --model qwen3-next-80b --state-dtype fp32",
            32 * 24_576 + 39_518_208 + 37_748_736,
        ),
    ] {
        let plan = plan(flags);
        assert_eq!(plan["bytes"], bytes, "{flags}");
        assert_eq!(pairs(&plan).iter().map(|pair| pair[2]).sum::<u64>(), bytes, "{flags}");
    }
}

#[test]
fn a_config_is_read_from_its_file_or_its_folder() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("config.json");
    let config =
        json!({"model_type": "llama", "num_hidden_layers": 2, "num_attention_heads": 4, "hidden_size": 32});
    std::fs::write(&file, config.to_string()).unwrap();
    for path in [folder.path(), &file] {
        assert_eq!(crate::json(command("plan --model").arg(path))["bytes_per_token"], 2 * 2 * 32 * 2);
    }
    std::fs::write(&file, r#"{"model_type": "llama"}"#).unwrap();
    let output = command("plan --model").arg(&file).output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(message.contains("config.json") && message.contains("num_hidden_layers"), "{message}");
    assert_eq!(output.status.code(), Some(2));
}

#[test]
#[cfg(feature = "hub")]
fn a_hub_id_is_read_from_the_cache_that_python_keeps() {
    let cache = tempfile::tempdir().unwrap();
    let model = cache.path().join("models--example--small");
    let config = r#"{"model_type": "llama", "num_hidden_layers": 3, "hidden_size": 64,
        "num_attention_heads": 4, "num_key_value_heads": 2}"#;
    for (path, text) in [("refs/main", "c0ffee"), ("snapshots/c0ffee/config.json", config)] {
        std::fs::create_dir_all(model.join(path).parent().unwrap()).unwrap();
        std::fs::write(model.join(path), text).unwrap();
    }
    let plan = |model| {
        let mut command = crate::command(&format!("plan --json --ctx tp1 --model {model}"));
        command.env("HF_HUB_CACHE", cache.path()).env("HF_HUB_OFFLINE", "1").output().unwrap()
    };
    let report: serde_json::Value = serde_json::from_slice(&plan("example/small").stdout).unwrap();
    assert_eq!(report["bytes_per_token"], 3 * 2 * 2 * 16 * 2);
    let absent = plan("example/other");
    let errors = String::from_utf8_lossy(&absent.stderr);
    assert_eq!(absent.status.code(), Some(2));
    assert!(errors.contains("no file or folder") && errors.contains("HF_HUB_OFFLINE"), "{errors}");
}

#[test]
fn a_cache_described_by_flags_and_a_draft_layer_have_their_sizes() {
    for (flags, bytes) in [
        ("--layers 2 --latent 64 --chunk 96", 2 * 32 * 128),
        ("--layers 2 --latent 64 --compress 4", 2 * 32 * 128),
        ("--layers 2 --latent 64 --state 10", 2 * (128 * 128 + 40)),
        ("--layers 2 --latent 64 --draft-like 1", 3 * 128 * 128),
        ("--layers 2 --latent 64 --draft smollm2-135m", 128 * (2 * 128 + 23_040)),
    ] {
        let output = crate::command(&format!("plan --json --ctx tp1 --tokens 128 {flags}")).output().unwrap();
        let report: serde_json::Value = serde_json::from_slice(&output.stdout).expect(flags);
        assert_eq!(report["bytes"], bytes, "{flags}");
    }
}
