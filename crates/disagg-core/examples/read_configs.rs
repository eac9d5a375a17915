//! Reads a model config from each line of standard input, and prints its cache or its refusal as a line of JSON.
//! `scripts/model_types.py` compares those with transformers.

use std::error::Error;

use disagg_core::model::{DType, Model};

fn main() -> Result<(), Box<dyn Error>> {
    for config in std::io::stdin().lines() {
        let model = Model::from_config_json(config?.as_bytes(), DType::Bf16);
        println!("{}", serde_json::to_string(&model.map_err(|error| error.to_string()))?);
    }
    Ok(())
}
