//! The flags that `bench` and `doctor` share: where the caches are, and what carries them.

use std::path::PathBuf;
use std::sync::Arc;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, ValueEnum};
use disagg_transceiver::transport::{self, Transport};
use disagg_transceiver::{Device, Result, Settings};
use serde::{Deserialize, Serialize};

use crate::invalid;

#[derive(Args, Clone, Serialize, Deserialize)]
#[group(id = "links")]
#[command(next_help_heading = "Links")]
pub struct Flags {
    /// What carries the cache; auto takes the best that works, and a named one never falls back to another
    #[arg(long, default_value = "auto", ignore_case = true, value_parser = transport_name())]
    pub transport: String,
    /// For efa: another libfabric provider, such as tcp
    #[arg(long)]
    provider: Option<String>,
    /// Where the caches are; auto takes the GPU if there is one
    #[arg(long, value_enum, ignore_case = true, default_value = "auto")]
    pub memory: Memory,
    /// A TOML file of settings; DISAGG_ variables override it, and these flags override both
    #[arg(long, value_name = "FILE")]
    settings: Option<PathBuf>,
}

fn transport_name() -> impl TypedValueParser<Value = String> {
    PossibleValuesParser::new(["auto", "local", "tcp", "ucx", "nccl", "efa"])
        .map(|name| name.to_ascii_lowercase())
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
        self.settings_over(Settings::default())
    }

    /// The same, with other `defaults`.
    pub fn settings_over(&self, defaults: Settings) -> Result<Settings> {
        let from_file = match &self.settings {
            Some(path) => defaults.with_file(path)?,
            None => defaults,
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

    pub fn transport(&self, name: &str) -> Result<Arc<dyn Transport>> {
        let found =
            transport::built_in(&self.settings()?).into_iter().find(|transport| transport.name() == name);
        found.ok_or_else(|| invalid(format!("there is no transport {name:?}")))
    }
}
