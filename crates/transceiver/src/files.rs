//! Reads the files that users name.

use std::io::Read;
use std::path::Path;

use disagg_core::model::{DType, Model};
use disagg_core::wire::channel::Secrets;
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

/// One secret on a line. Lines that start with `#` are comments.
pub(crate) fn read_secrets(path: &Path) -> Result<Secrets> {
    let parse = |bytes: Vec<u8>| {
        let text = encoding_rs::UTF_8.decode(&bytes).0;
        let lines = text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
        let secrets = Secrets::new(lines)?;
        ensure!(!secrets.is_empty(), Invalid, "it holds no secret");
        Ok(secrets)
    };
    read(path).and_then(parse).map_err(|error| error.context(path.display()))
}

pub(crate) fn read(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let len = std::fs::File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|cause| error!(Invalid, "{cause}"))?;
    ensure!(len as u64 <= MAX_FILE_BYTES, Invalid, "the file is larger than 16 MiB");
    Ok(bytes)
}
