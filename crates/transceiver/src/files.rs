//! Reads the files that users name.

use std::io::Read;
use std::path::Path;

use disagg_core::model::{DType, Model};
use disagg_core::{Result, ensure, error};

const MAX_FILE_BYTES: u64 = 16 << 20;

/// The model that a Hugging Face `config.json`, or the folder that holds one, describes, cached as `dtype`.
///
/// # Errors
/// Names the file, and the key that is missing or wrong. A shape is never guessed.
pub fn load_model(path: impl AsRef<Path>, dtype: DType) -> Result<Model> {
    let path = path.as_ref();
    let file = if path.is_dir() { path.join("config.json") } else { path.into() };
    read(&file)
        .and_then(|bytes| Model::from_config_json(&bytes, dtype))
        .map_err(|error| error.context(file.display()))
}

pub(crate) fn read(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let len = std::fs::File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|cause| error!(Invalid, "{cause}"))?;
    ensure!(len as u64 <= MAX_FILE_BYTES, Invalid, "the file is larger than 16 MiB");
    Ok(bytes)
}
