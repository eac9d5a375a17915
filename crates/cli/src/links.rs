//! The flags that `bench` and `doctor` share: where the caches are, and what carries them.

use std::path::PathBuf;
use std::sync::Arc;

use clap::{Args, ValueEnum};
use disagg_transceiver::transport::{self, Transport};
use disagg_transceiver::{Device, Result, Settings};
use serde::{Deserialize, Serialize};

use crate::invalid;

#[derive(Args, Clone, Serialize, Deserialize)]
#[group(id = "links")]
pub struct Flags {
    /// auto, local, tcp, ucx, nccl or efa; a named one never falls back to another
    #[arg(long, default_value = "auto", value_parser = ["auto", "local", "tcp", "ucx", "nccl", "efa"], hide_possible_values = true)]
    pub transport: String,
    /// For efa: another libfabric provider, such as tcp
    #[arg(long)]
    provider: Option<String>,
    /// Where the caches are; auto takes the GPU if there is one
    #[arg(long, value_enum, default_value = "auto")]
    pub memory: Memory,
    /// A TOML file of transceiver settings
    #[arg(long)]
    settings: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
pub enum Memory {
    Auto,
    Host,
    Gpu,
}

impl Flags {
    /// These flags, with only the transport `name` allowed.
    pub fn only(&self, name: &str) -> Self {
        Self {
            transport: name.into(),
            provider: if name == "efa" { self.provider.clone() } else { None },
            ..self.clone()
        }
    }

    pub fn on_gpu(&self) -> Result<bool> {
        Ok(match self.memory {
            Memory::Host => false,
            Memory::Auto => Device::gpu_count().is_ok(),
            Memory::Gpu => Device::gpu_count()? > 0,
        })
    }

    /// The file, then the environment, then the flags.
    pub fn settings(&self) -> Result<Settings> {
        let from_file = match &self.settings {
            Some(path) => Settings::from_file(path)?,
            None => Settings::default(),
        };
        let mut settings = from_file.with_environment()?;
        if self.provider.is_some() && !matches!(self.transport.as_str(), "auto" | "efa") {
            return Err(invalid(format!(
                "--provider is for efa, and cannot go with --transport {}",
                self.transport
            )));
        }
        settings.efa_provider = self.provider.clone().or(settings.efa_provider);
        if self.transport != "auto" {
            settings.transports = vec![self.transport.clone()];
        }
        Ok(settings)
    }

    /// Whether the user has set `bind`, even if only to its default.
    pub fn gives_bind(&self) -> bool {
        let file = self.settings.as_ref().and_then(|path| std::fs::read(path).ok()).unwrap_or_default();
        String::from_utf8_lossy(&file).parse::<toml::Table>().is_ok_and(|table| table.contains_key("bind"))
            || std::env::var_os("DISAGG_BIND").is_some_and(|value| !value.is_empty())
    }

    pub fn transport(&self, name: &str) -> Result<Arc<dyn Transport>> {
        let found =
            transport::built_in(&self.settings()?).into_iter().find(|transport| transport.name() == name);
        found.ok_or_else(|| invalid(format!("there is no transport {name:?}")))
    }
}
