//! One end of a channel, without a socket: a test hands it the bytes that arrive, and takes those that it sends.

use disagg_core::wire::channel::{Channel, Handshake, Party, Randomness, Terms};
use disagg_core::{Error, Result};

/// An end that sends its texts as soon as its channel is open.
pub struct End {
    handshake: Handshake,
    /// The channel, once it is open.
    pub channel: Option<Channel>,
    /// What it says.
    pub texts: Vec<String>,
    /// What it has put on the wire.
    pub sent: Vec<u8>,
    /// The other end's texts.
    pub heard: Vec<String>,
    /// Why it has stopped listening.
    pub error: Option<Error>,
}

impl End {
    /// Begins the handshake.
    pub fn new(party: Party, randomness: Randomness, texts: Vec<String>) -> Self {
        let handshake = Handshake::new(party, randomness);
        let mut end =
            Self { handshake, channel: None, texts, sent: Vec::new(), heard: Vec::new(), error: None };
        end.hear(&[]);
        end
    }

    /// These bytes arrive.
    pub fn hear(&mut self, bytes: &[u8]) {
        if self.error.is_none() {
            self.error = self.try_hear(bytes).err();
        }
    }

    /// What the ends have agreed on, once the channel is open.
    pub fn terms(&self) -> Option<Terms> {
        self.channel.as_ref().map(|channel| channel.terms)
    }

    fn try_hear(&mut self, bytes: &[u8]) -> Result<()> {
        let channel = match &mut self.channel {
            Some(channel) => {
                channel.reader.tail().extend(bytes);
                channel
            }
            None => {
                self.handshake.tail().extend(bytes);
                let Some(mut channel) = self.handshake.advance(&mut self.sent)? else { return Ok(()) };
                for text in &self.texts {
                    channel.writer.write(text, &mut self.sent)?;
                }
                self.channel.insert(channel)
            }
        };
        while let Some(text) = channel.reader.next_frame()? {
            self.heard.push(text);
        }
        Ok(())
    }
}
