//! The flags that `bench` and `doctor` share: where the caches are, and what carries them.

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, ValueEnum};
use disagg_transceiver::transport::{self, Transport};
use disagg_transceiver::{Device, Result, Settings};
use serde::{Deserialize, Serialize};

use crate::{invalid, log};

#[derive(Args, Clone, Serialize, Deserialize)]
#[group(id = "links")]
#[command(next_help_heading = "Links")]
pub struct Flags {
    /// What carries the cache; auto takes the best that works and the settings allow, and a named one never falls back to another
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

    /// Refuses bad settings, and warns of unknown variables. A command calls it once, before any rank starts.
    ///
    /// Under a launcher, the ranks listen on `launched_bind`.
    pub fn check(&self, launched_bind: Option<IpAddr>) -> Result<()> {
        let mut settings = self.read_settings(Settings::default())?;
        settings.bind = launched_bind.unwrap_or(settings.bind);
        settings.check()?;
        self.transports().map(drop)
    }

    /// The file, then the environment, then the flags.
    pub fn settings(&self) -> Result<Settings> {
        self.settings_over(Settings::default())
    }

    /// The same, with other `defaults`. It is silent, or every rank would repeat the warnings of [`check`](Self::check).
    pub fn settings_over(&self, defaults: Settings) -> Result<Settings> {
        log::silently(|| self.read_settings(defaults))
    }

    fn read_settings(&self, defaults: Settings) -> Result<Settings> {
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

    /// The transports that a rank would try.
    pub fn transports(&self) -> Result<Vec<Arc<dyn Transport>>> {
        let settings = self.settings()?;
        if settings.transports.is_empty() {
            return Ok(transport::built_in(&settings));
        }
        settings.transports.iter().map(|name| self.transport(name)).collect()
    }

    pub fn transport(&self, name: &str) -> Result<Arc<dyn Transport>> {
        let built_in = transport::built_in(&self.settings()?);
        let names = Vec::from_iter(built_in.iter().map(|transport| transport.name()));
        let found = built_in.iter().find(|transport| transport.name().eq_ignore_ascii_case(name)).cloned();
        found.ok_or_else(|| invalid(format!("there is no transport {name:?}, only {}", names.join(", "))))
    }
}
