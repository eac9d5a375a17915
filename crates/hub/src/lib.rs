//! Finds a model's files by its Hugging Face id, in the cache that Python's `huggingface_hub` uses too, or on the hub.
//!
//! It serves the `disagg` command and the example engine. The transceiver itself never uses it.

mod download;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;

use disagg_core::{Result, ensure, error};
use hf_hub::{Cache, Repo};

/// A mirror can take minutes to fetch a file that it lacks.
const PATIENCE: Duration = Duration::from_secs(300);

/// Whether `name` reads `owner/model`. It becomes part of a path and of a URL, so nothing else may pass.
pub fn is_id(name: &str) -> bool {
    let is_word = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    let is_config = name.to_ascii_lowercase().ends_with(".json");
    !is_config && name.split_once('/').is_some_and(|(owner, model)| is_word(owner) && is_word(model))
}

/// A hub and its local cache.
pub struct Hub {
    endpoint: String,
    token: Option<String>,
    cache: Cache,
    is_offline: bool,
    /// How long the hub may stay silent.
    patience: Duration,
}

impl Hub {
    /// Follows `HF_ENDPOINT`, `HF_TOKEN` or a saved login, `HF_HUB_OFFLINE`, `HF_HUB_CACHE`, `HF_HOME` and `XDG_CACHE_HOME`.
    ///
    /// # Errors
    /// If none of these, nor a home folder, says where the cache is.
    pub fn from_env() -> Result<Self> {
        Self::from_variables(|name| std::env::var(name).ok())
    }

    fn from_variables(lookup: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let variable = |name| lookup(name).filter(|value| !value.is_empty());
        let home = variable("HF_HOME")
            .map(PathBuf::from)
            .or_else(|| Some(Path::new(&variable("XDG_CACHE_HOME")?).join("huggingface")))
            .or_else(|| Some(std::env::home_dir()?.join(".cache/huggingface")));
        let usual_cache = home.map(|home| Cache::new(home.join("hub")));
        let saved_token = usual_cache.as_ref().and_then(Cache::token);
        let cache = variable("HF_HUB_CACHE").map(|folder| Cache::new(folder.into())).or(usual_cache);
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        let offline = variable("HF_HUB_OFFLINE").unwrap_or_default().to_ascii_lowercase();
        Ok(Self {
            endpoint: endpoint.trim_end_matches('/').into(),
            token: variable("HF_TOKEN").or(saved_token),
            cache: cache.ok_or_else(|| error!(Invalid, "there is no home folder for models; set HF_HOME"))?,
            is_offline: ["1", "true", "yes", "on"].contains(&offline.as_str()),
            patience: PATIENCE,
        })
    }

    /// The path of one of a model's files, which is downloaded if the cache lacks it. A cached file is never updated.
    ///
    /// Any number of threads and processes may call this at once.
    ///
    /// # Errors
    /// `Invalid` if there is no such model or file, and `Unavailable` if the hub or the cache cannot be used.
    pub fn file(&self, model: &str, name: &str) -> Result<PathBuf> {
        ensure!(is_id(model), Invalid, "{model:?} is no hub id, which reads owner/model");
        let cached = self.cache.model(model.into());
        // A complete cache needs no lock, so it may be read-only.
        if let Some(path) = cached.get(name) {
            return Ok(path);
        }
        let folder = self.cache.path().display();
        ensure!(!self.is_offline, Invalid, "{folder} has no {name} of {model}, and HF_HUB_OFFLINE is set");
        let _turn = self
            .wait_for_turn(model)
            .map_err(|cause| error!(Unavailable, "cannot write to {folder}: {cause}; set HF_HUB_CACHE"))?;
        match cached.get(name) {
            Some(path) => Ok(path),
            None => download::download(self, model, name)
                .map_err(|cause| cause.context(format_args!("cannot download {name} of {model}"))),
        }
    }

    /// Callers that start together share one download. The lock ends with the file, or with its process.
    fn wait_for_turn(&self, model: &str) -> std::io::Result<File> {
        let locks = self.cache.path().join(".locks");
        fs::create_dir_all(&locks)?;
        let lock = File::create(locks.join(Repo::model(model.into()).folder_name() + ".disagg"))?;
        lock.lock()?;
        Ok(lock)
    }
}

#[cfg(test)]
mod tests;
