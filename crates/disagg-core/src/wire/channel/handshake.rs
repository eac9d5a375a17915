//! The state machine that opens a [`Channel`]. The parent module says what crosses, and why that is safe.

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use snow::HandshakeState;

use super::secret::MAX_SECRETS;
use super::{Capabilities, Channel, FrameReader, FrameWriter, Preamble, Secrets, Terms, noise};
use crate::wire::{decode, encode, to_body};
use crate::{Error, Result, ensure, error};

/// Which end of a connection this is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It has opened the connection.
    Dialler,
    /// It has accepted it.
    Listener,
}

/// What one end brings to a handshake.
#[derive(Clone, Debug)]
pub struct Party {
    /// Which end it is.
    pub role: Role,
    /// The listener's address, as this end knows it. Under a secret, both must know it alike.
    pub address: String,
    /// The two meet if they share a secret, or neither has any.
    pub secrets: Secrets,
    /// The channel is encrypted if either end wants that.
    pub wants_encryption: bool,
    /// The versions that it speaks.
    pub versions: Preamble,
    /// The features that it has.
    pub capabilities: Capabilities,
}

/// Bytes that nobody can guess, new for each handshake.
pub struct Randomness {
    /// It is sent in the clear.
    pub challenge: [u8; 32],
    /// An ephemeral private key for each secret.
    pub ephemeral_keys: [[u8; 32]; MAX_SECRETS],
}

/// One end of a handshake.
///
/// Call [`advance`](Self::advance), and send what it has written, even if it fails: that tells the peer why. Until it
/// gives a channel or an error, append what arrives to [`tail`](Self::tail), and call it again.
pub struct Handshake {
    party: Party,
    randomness: Randomness,
    reader: FrameReader,
    state: State,
}

/// What a handshake waits for.
enum State {
    Start,
    Preamble,
    Opening {
        their_preamble: [u8; Preamble::BYTES],
    },
    Proofs {
        terms: Terms,
        prologue: Vec<u8>,
    },
    /// The dialler has begun a Noise handshake for each of its secrets.
    Answer {
        terms: Terms,
        begun: Vec<HandshakeState>,
    },
    Over,
}

#[derive(Serialize, Deserialize)]
struct Opening {
    #[serde(with = "serde_bytes")]
    challenge: [u8; 32],
    capabilities: Capabilities,
    wants_encryption: bool,
    has_secret: bool,
}

#[derive(Serialize, Deserialize)]
struct Proofs {
    messages: Vec<ByteBuf>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Answer {
    /// The reply to one of the proofs.
    Accepted(ByteBuf),
    Refused(String),
}

impl Party {
    /// An end with this build's versions and capabilities.
    pub fn new(role: Role, address: &str, secrets: Secrets, wants_encryption: bool) -> Self {
        Self {
            role,
            address: address.into(),
            secrets,
            wants_encryption,
            versions: Preamble::OURS,
            capabilities: Capabilities::OURS,
        }
    }
}

impl Handshake {
    /// Begins on a connection over which nothing has crossed.
    pub fn new(party: Party, randomness: Randomness) -> Self {
        Self { party, randomness, reader: FrameReader::for_a_stranger(), state: State::Start }
    }

    /// Begins on a connection whose preambles have crossed already, as on a port that also takes data connections.
    pub fn after_preambles(party: Party, randomness: Randomness, theirs: [u8; Preamble::BYTES]) -> Self {
        let mut handshake = Self { state: State::Preamble, ..Self::new(party, randomness) };
        handshake.tail().extend(theirs);
        handshake
    }

    /// Where to append what arrives.
    pub fn tail(&mut self) -> &mut Vec<u8> {
        self.reader.tail()
    }

    /// Goes as far as the bytes that have arrived allow, and appends to `out` what must be sent.
    ///
    /// # Errors
    /// [`Mismatch`](crate::ErrorKind::Mismatch) if no version is common, [`Untrusted`](crate::ErrorKind::Untrusted) if
    /// either end refuses the other's proof, and [`Protocol`](crate::ErrorKind::Protocol) for anything malformed.
    pub fn advance(&mut self, out: &mut Vec<u8>) -> Result<Option<Channel>> {
        if let State::Start = self.state {
            out.extend(self.party.versions.to_bytes());
            self.state = State::Preamble;
        }
        while let Some(input) = self.next_input()? {
            // An error leaves the handshake over.
            match std::mem::replace(&mut self.state, State::Over) {
                State::Preamble => self.state = self.on_preamble(&input, out)?,
                State::Opening { their_preamble } => {
                    self.state = self.on_opening(their_preamble, &input, out)?
                }
                State::Proofs { terms, prologue } => {
                    let finished = self.on_proofs(&prologue, decode(&input)?, out)?;
                    return Ok(Some(self.open_channel(terms, finished)));
                }
                State::Answer { terms, begun } => {
                    let finished = on_answer(begun, decode(&input)?)?;
                    return Ok(Some(self.open_channel(terms, finished)));
                }
                State::Start | State::Over => return Err(error!(Protocol, "the handshake is over")),
            }
        }
        Ok(None)
    }

    fn next_input(&mut self) -> Result<Option<Vec<u8>>> {
        let input = match self.state {
            State::Preamble => self.reader.next_record(Preamble::BYTES)?,
            _ => self.reader.next_body()?,
        };
        Ok(input.map(Vec::from))
    }

    fn our_opening(&self) -> Opening {
        Opening {
            challenge: self.randomness.challenge,
            capabilities: self.party.capabilities,
            wants_encryption: self.party.wants_encryption,
            has_secret: !self.party.secrets.is_empty(),
        }
    }

    fn on_preamble(&self, bytes: &[u8], out: &mut Vec<u8>) -> Result<State> {
        let their_preamble = bytes.try_into().unwrap_or_default();
        self.party.versions.agree(their_preamble)?;
        encode(&self.our_opening(), out)?;
        Ok(State::Opening { their_preamble })
    }

    fn on_opening(
        &self,
        their_preamble: [u8; Preamble::BYTES],
        body: &[u8],
        out: &mut Vec<u8>,
    ) -> Result<State> {
        let ours = self.our_opening();
        let theirs: Opening = decode(body)?;
        ensure!(
            ours.has_secret == theirs.has_secret,
            Untrusted,
            "only one side has a cluster secret; give both the same"
        );
        let terms = Terms {
            version: self.party.versions.agree(their_preamble)?,
            capabilities: ours.capabilities.shared_with(theirs.capabilities),
            is_encrypted: ours.wants_encryption || theirs.wants_encryption,
        };
        // The peer's opening goes in as it came, so that fields which we do not know are covered too.
        let our_part = prologue_part(self.party.versions.to_bytes(), &to_body(&ours)?);
        let their_part = prologue_part(their_preamble, body);
        match self.party.role {
            Role::Dialler => {
                let begun = self.prove(&[our_part, their_part].concat(), out)?;
                Ok(State::Answer { terms, begun })
            }
            Role::Listener => Ok(State::Proofs { terms, prologue: [their_part, our_part].concat() }),
        }
    }

    fn prove(&self, prologue: &[u8], out: &mut Vec<u8>) -> Result<Vec<HandshakeState>> {
        let mut begun = Vec::new();
        let mut messages = Vec::new();
        for (psk, ephemeral) in self.party.secrets.keys().iter().zip(self.randomness.ephemeral_keys) {
            let mut state =
                noise::builder(psk, prologue, ephemeral)?.build_initiator().map_err(noise::failed)?;
            messages.push(noise::write(&mut state, self.party.address.as_bytes())?.into());
            begun.push(state);
        }
        encode(&Proofs { messages }, out)?;
        Ok(begun)
    }

    fn on_proofs(&self, prologue: &[u8], proofs: Proofs, out: &mut Vec<u8>) -> Result<HandshakeState> {
        match self.check(prologue, &proofs) {
            Ok(mut state) => {
                encode(&Answer::Accepted(noise::write(&mut state, &[])?.into()), out)?;
                Ok(state)
            }
            Err(refusal) => {
                encode(&Answer::Refused(refusal.to_string()), out)?;
                Err(refusal)
            }
        }
    }

    /// Finds a proof of one of our secrets. Its errors are in words that suit both sides.
    fn check(&self, prologue: &[u8], proofs: &Proofs) -> Result<HandshakeState> {
        let Party { secrets, address, .. } = &self.party;
        for (psk, ephemeral) in secrets.keys().iter().zip(self.randomness.ephemeral_keys) {
            for message in proofs.messages.iter().take(MAX_SECRETS) {
                let mut state =
                    noise::builder(psk, prologue, ephemeral)?.build_responder().map_err(noise::failed)?;
                let Some(dialled) = noise::read(&mut state, message) else { continue };
                ensure!(
                    secrets.is_empty() || dialled == address.as_bytes(),
                    Untrusted,
                    "the rank at {address} was dialled as {:?}; under a secret, use the address that it advertises",
                    String::from_utf8_lossy(&dialled)
                );
                return Ok(state);
            }
        }
        Err(unproved())
    }

    fn open_channel(&mut self, terms: Terms, finished: HandshakeState) -> Channel {
        let ciphers = noise::split(finished);
        Channel {
            terms,
            reader: std::mem::take(&mut self.reader).trusted(terms.is_encrypted.then_some(ciphers.opening)),
            writer: FrameWriter { cipher: terms.is_encrypted.then_some(ciphers.sealing) },
        }
    }
}

fn on_answer(begun: Vec<HandshakeState>, answer: Answer) -> Result<HandshakeState> {
    let message = match answer {
        Answer::Accepted(message) => message,
        Answer::Refused(reason) => return Err(error!(Untrusted, "{reason}")),
    };
    for mut state in begun {
        if noise::read(&mut state, &message).is_some() {
            return Ok(state);
        }
    }
    Err(unproved())
}

/// The length keeps bytes from being moved between the two ends' parts.
fn prologue_part(preamble: [u8; Preamble::BYTES], opening: &[u8]) -> Vec<u8> {
    [&preamble[..], &(opening.len() as u32).to_le_bytes(), opening].concat()
}

fn unproved() -> Error {
    error!(
        Untrusted,
        "the two sides' cluster secrets differ, or the handshake was altered; give both the same"
    )
}
