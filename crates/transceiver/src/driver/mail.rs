//! Reads a control connection whose frames come through a mailbox. Its socket then carries only the bytes that
//! wake a sleeping reader, and the news that the peer has gone.

use std::io;
use std::sync::Arc;

use disagg_core::Result;
use disagg_memory::MailReader;
use tokio::io::AsyncReadExt;
use tokio::net::tcp::OwnedReadHalf;

use super::busy::Busy;
use super::connection::lost;

pub(super) struct Mail {
    pub reader: MailReader,
    pub busy: Arc<Busy>,
}

impl Mail {
    /// Waits for bytes, and appends them. It is cancel-safe.
    pub async fn read(&mut self, socket: &mut OwnedReadHalf, inbox: &mut Vec<u8>) -> Result<()> {
        // A peer that never pauses must not keep the others from their turn.
        tokio::task::consume_budget().await;
        let (mut is_open, mut wake_ups) = (true, [0; 256]);
        loop {
            let is_busy = self.busy.is_on();
            self.reader.set_sleeping(!is_busy);
            if self.reader.read(inbox)? {
                self.reader.set_sleeping(false);
                return Ok(());
            } else if !is_open {
                return Err(lost(io::ErrorKind::UnexpectedEof.into()));
            }
            tokio::select! {
                biased;
                // A process that exits with wake-ups unread resets its socket, so an error is an end too.
                read = socket.read(&mut wake_ups) => is_open = matches!(read, Ok(1..)),
                () = tokio::task::yield_now(), if is_busy => {}
                () = self.busy.begins(), if !is_busy => {}
            }
        }
    }
}
