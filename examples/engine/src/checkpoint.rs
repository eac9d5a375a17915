//! Finds a model's files in a folder, or downloads them once from the Hugging Face hub.

use std::fs::{self, File};
use std::io::{self, BufReader};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::de::IgnoredAny;
use tokenizers::Tokenizer;
use ureq::tls::{RootCerts, TlsConfig};

use crate::weights::Weights;

/// A model that is small enough for a CPU and still writes sensible text.
pub const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

const CONFIG: &str = "config.json";
const TOKENIZER: &str = "tokenizer.json";
const WEIGHTS: &str = "model.safetensors";
const FILES: [&str; 3] = [CONFIG, TOKENIZER, WEIGHTS];

/// How long the hub may stay silent. A mirror can take minutes to fetch a file that it lacks.
const PATIENCE: Duration = Duration::from_secs(300);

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
    /// Finds `model`, which is a folder or a hub id such as [`DEFAULT_MODEL`].
    ///
    /// A hub model is downloaded from `HF_ENDPOINT` (by default huggingface.co), with `HF_TOKEN` if set,
    /// into `disagg/` under `HF_HOME` (by default `huggingface/` in `XDG_CACHE_HOME` or `~/.cache`).
    /// Any number of processes may call this at once. A cached model is never checked for updates.
    pub fn locate(model: &str) -> Result<Self> {
        let folder = if Path::new(model).is_dir() {
            PathBuf::from(model)
        } else {
            ensure!(is_hub_id(model), "{model:?} is neither a folder nor a hub id such as {DEFAULT_MODEL}");
            Hub::from_env()?.fetch(model)?
        };
        if let Some(name) = missing(&folder).next() {
            bail!("{} has no {name}; a model's folder needs {}", folder.display(), FILES.join(", "));
        }
        Ok(Self {
            config: folder.join(CONFIG),
            tokenizer: folder.join(TOKENIZER),
            weights: folder.join(WEIGHTS),
        })
    }

    /// Reads the model's tokenizer.
    pub fn load_tokenizer(&self) -> Result<Tokenizer> {
        Tokenizer::from_file(&self.tokenizer)
            .map_err(|error| anyhow!("cannot read {}: {error}", self.tokenizer.display()))
    }
}

fn missing(folder: &Path) -> impl Iterator<Item = &'static str> {
    FILES.into_iter().filter(|name| !folder.join(name).is_file())
}

/// Whether `model` reads `owner/name`. It becomes part of a path and of a URL, so nothing else may pass.
fn is_hub_id(model: &str) -> bool {
    let is_name = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    model.split_once('/').is_some_and(|(owner, name)| is_name(owner) && is_name(name))
}

struct Hub {
    endpoint: String,
    token: Option<String>,
    cache: PathBuf,
}

impl Hub {
    fn from_env() -> Result<Self> {
        let var = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let home = var("HF_HOME")
            .map(PathBuf::from)
            .or_else(|| Some(Path::new(&var("XDG_CACHE_HOME")?).join("huggingface")))
            .or_else(|| Some(std::env::home_dir()?.join(".cache/huggingface")))
            .context("there is no home folder to keep the model in; set HF_HOME")?;
        let endpoint = var("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        Ok(Self { endpoint, token: var("HF_TOKEN"), cache: home.join("disagg") })
    }

    /// Downloads whichever of `model`'s files the cache lacks, and returns their folder.
    fn fetch(&self, model: &str) -> Result<PathBuf> {
        let folder = self.cache.join(model);
        // A complete cache needs no lock, so it may be read-only.
        if missing(&folder).next().is_none() {
            return Ok(folder);
        }
        // Processes that start together wait for one download. The lock dies with its holder.
        let lock =
            fs::create_dir_all(&folder).and_then(|()| File::create(folder.join(".lock"))).with_context(
                || format!("cannot write to {}; set HF_HOME to another folder", folder.display()),
            )?;
        lock.lock().with_context(|| format!("cannot lock {}", folder.display()))?;

        for name in missing(&folder) {
            let url = format!("{}/{model}/resolve/main/{name}", self.endpoint.trim_end_matches('/'));
            let partial = folder.join(".partial");
            self.download(&url, &partial)
                .and_then(|()| check_whole(name, &partial))
                .with_context(|| format!("cannot download {url}"))?;
            fs::rename(&partial, folder.join(name))?;
        }
        Ok(folder)
    }

    fn download(&self, url: &str, path: &Path) -> Result<()> {
        #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but aws-lc is slow to build")]
        let provider = rustls::crypto::ring::default_provider();
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(provider));
        let agent = ureq::Agent::config_builder()
            .tls_config(tls.build())
            .timeout_connect(Some(PATIENCE))
            .timeout_per_read(Some(PATIENCE))
            .build()
            .new_agent();
        let mut request = agent.get(url);
        if let Some(token) = &self.token {
            // ureq drops this header on a redirect, so the hub's storage hosts never see it.
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        let response = match request.call() {
            Err(ureq::Error::StatusCode(status @ (401 | 403 | 404))) => {
                bail!("status {status}; check the model's name, and set HF_TOKEN if it is gated or private")
            }
            response => response?,
        };
        let mut file = File::create(path)?;
        io::copy(&mut response.into_body().into_reader(), &mut file)?;
        // Otherwise a crash could keep the rename and lose the data.
        Ok(file.sync_all()?)
    }
}

/// Catches what HTTP does not: a proxy's error page, or a cut in a body that came with no length.
fn check_whole(name: &str, path: &Path) -> Result<()> {
    if name == WEIGHTS {
        Weights::open(path)?;
    } else {
        serde_json::from_reader::<_, IgnoredAny>(BufReader::new(File::open(path)?))
            .context("it is not JSON")?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, Write};
    use std::net::TcpListener;
    use std::thread::{self, JoinHandle};

    use super::*;

    const JSON: &[u8] = b"{}";
    const TENSORS: &[u8] =
        b"\x36\0\0\0\0\0\0\0{\"w\":{\"dtype\":\"F32\",\"shape\":[1],\"data_offsets\":[0,4]}}\0\0\0\0";

    /// A hub that answers one request with each body and then goes away. It returns the requests' heads.
    fn serve(cache: &Path, bodies: Vec<&'static [u8]>) -> (Hub, JoinHandle<Vec<String>>) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}/", listener.local_addr().unwrap());
        let answer = move |body: &[u8]| {
            let (mut stream, _) = listener.accept().unwrap();
            let lines = BufReader::new(&stream).lines().map(Result::unwrap);
            let head = lines.take_while(|line| !line.is_empty()).collect::<Vec<_>>().join("\n");
            stream.write_all(&[b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n", body].concat()).unwrap();
            head
        };
        let server = thread::spawn(move || bodies.into_iter().map(answer).collect());
        (Hub { endpoint, token: Some("example".into()), cache: cache.into() }, server)
    }

    #[test]
    fn callers_that_start_together_share_one_download() {
        let cache = tempfile::tempdir().unwrap();
        let (hub, server) = serve(cache.path(), vec![JSON, JSON, TENSORS]);
        thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| {
                    assert_eq!(fs::read(hub.fetch("a/b").unwrap().join(WEIGHTS)).unwrap(), TENSORS)
                });
            }
        });
        let heads = server.join().unwrap();
        assert!(heads[0].starts_with("GET /a/b/resolve/main/config.json "));
        assert!(heads.iter().all(|head| head.contains("Bearer example")));
    }

    #[test]
    fn a_bad_download_is_not_kept_and_the_next_call_fetches_it_again() {
        let cache = tempfile::tempdir().unwrap();
        let cut = &TENSORS[..TENSORS.len() - 1];
        let (hub, _) = serve(cache.path(), vec![b"<html>", JSON, JSON, cut, TENSORS]);
        for name in [CONFIG, WEIGHTS] {
            assert!(hub.fetch("a/b").is_err());
            assert_eq!(missing(&cache.path().join("a/b")).next(), Some(name));
        }
        assert_eq!(fs::read(hub.fetch("a/b").unwrap().join(WEIGHTS)).unwrap(), TENSORS);
    }

    #[test]
    fn a_mistyped_path_is_not_taken_for_a_hub_id() {
        assert!(is_hub_id(DEFAULT_MODEL));
        for path in ["", "model", "./model", "../model", "/model", "a/..", "a/b/c", "a/b?c"] {
            assert!(!is_hub_id(path), "{path}");
        }
    }
}
