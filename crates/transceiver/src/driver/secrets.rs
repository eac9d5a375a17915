//! The secrets in force. Their file is read again for each handshake, so that they rotate with no restart.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use disagg_core::wire::channel::Secrets;
use disagg_core::{Result, error};
use disagg_transport::blocking;
use parking_lot::Mutex;

use super::meters::Meters;
use crate::Settings;
use crate::files::read_secrets;

/// A file system that hangs delays a handshake only this long.
const READ_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) struct LiveSecrets {
    file: Option<PathBuf>,
    last_good: Arc<Mutex<Secrets>>,
    /// Held by the thread that reads, so that a flood of connections starts only one at a time.
    turn: Arc<tokio::sync::Mutex<()>>,
}

impl LiveSecrets {
    pub fn new(settings: &Settings) -> Result<Self> {
        Ok(Self {
            file: settings.secrets_file.clone(),
            last_good: Arc::new(Mutex::new(settings.read_secrets()?)),
            turn: Arc::default(),
        })
    }

    /// A file that is missing or wrong changes nothing, so that a slip in a rotation neither opens nor closes the rank.
    pub async fn current(&self, meters: &Meters) -> Secrets {
        if let Some(file) = &self.file {
            let late = |_| Err(error!(Timeout, "{} was not read within {READ_TIMEOUT:?}", file.display()));
            let read = tokio::time::timeout(READ_TIMEOUT, self.read(file.clone())).await;
            if let Err(error) = read.unwrap_or_else(late) {
                meters.stale_secrets(&error);
            }
        }
        self.last_good.lock().clone()
    }

    async fn read(&self, file: PathBuf) -> Result<()> {
        let turn = self.turn.clone().lock_owned().await;
        let last_good = self.last_good.clone();
        blocking(move || {
            let _turn = turn;
            let secrets = read_secrets(&file)?;
            *last_good.lock() = secrets;
            Ok(())
        })
        .await
    }
}
