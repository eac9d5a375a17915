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

/// One secret per line. Lines that start with `#` are comments.
pub(crate) fn read_secrets(path: &Path) -> Result<Secrets> {
    let parse = |bytes: Vec<u8>| {
        let text = encoding_rs::UTF_8.decode(&bytes).0;
        let lines =
            text.split(['\n', '\r']).map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Settings;

    /// `text` as editors save it.
    fn saved(text: &str) -> Vec<Vec<u8>> {
        let windows = format!("\u{feff}{}", text.replace('\n', " \r\n"));
        vec![windows.encode_utf16().flat_map(u16::to_le_bytes).collect(), windows.into(), text.trim().into()]
    }

    #[test]
    fn a_file_means_the_same_however_it_was_saved() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let secrets = "# the new one\n0123456789abcdef\n";
        for bytes in saved(secrets).into_iter().chain([secrets.replace('\n', "\r").into()]) {
            std::fs::write(&file, bytes).unwrap();
            assert_eq!(read_secrets(file.path()), Secrets::new(["0123456789abcdef"]));
        }
        for bytes in saved("strict = true\nchunk_bytes = '1MiB'\n") {
            std::fs::write(&file, bytes).unwrap();
            assert_eq!(Settings::from_file(&file), Ok(Settings::default().strict(true).chunk_bytes(1 << 20)));
        }
    }
}
