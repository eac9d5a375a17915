//! Finds a model's files in a folder, or by its id on the Hugging Face hub.

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};
use disagg_hub::Hub;
use tokenizers::Tokenizer;

/// A model that is small enough for a CPU and still writes sensible text.
pub const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// The files of one model on the local disk.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Checkpoint {
    /// The model's `config.json`.
    pub config: PathBuf,
    /// The model's `tokenizer.json`.
    pub tokenizer: PathBuf,
    /// The model's `model.safetensors`. Weights that are split over several files are not supported.
    pub weights: PathBuf,
}

impl Checkpoint {
    /// Finds `model`, which is a folder or a hub id such as [`DEFAULT_MODEL`]. A hub's files are downloaded once.
    pub fn locate(model: &str) -> Result<Self> {
        Ok(Self {
            config: find(model, "config.json")?,
            tokenizer: find(model, "tokenizer.json")?,
            weights: find(model, "model.safetensors")?,
        })
    }

    /// Reads the model's tokenizer.
    pub fn load_tokenizer(&self) -> Result<Tokenizer> {
        Tokenizer::from_file(&self.tokenizer)
            .map_err(|error| anyhow!("cannot read {}: {error}", self.tokenizer.display()))
    }
}

fn find(model: &str, name: &str) -> Result<PathBuf> {
    let folder = Path::new(model);
    if folder.is_dir() {
        ensure!(folder.join(name).is_file(), "{} has no {name}", folder.display());
        return Ok(folder.join(name));
    }
    ensure!(disagg_hub::is_id(model), "{model:?} is neither a folder nor a hub id such as {DEFAULT_MODEL}");
    Ok(Hub::from_env()?.file(model, name)?)
}
