//! Seals and opens the records of one direction of one stream, as Noise's cipher state does with AES-256-GCM.
//!
//! A record's nonce is its number, which is never sent. So a record opens only in its own place: not twice, not out of
//! order, and not after one that is missing. It works in place, which `snow`'s own cipher state cannot.

use std::fmt;

use ring::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use serde::{Deserialize, Serialize};

use crate::{Error, Result, error};

/// What sealing adds to a record.
pub const TAG_BYTES: usize = 16;
const KEY_BYTES: usize = 32;
/// After this much, both ends move on to the next key. TLS 1.3 puts the limit for one key of AES-GCM at 360 GiB,
/// which a busy stream passes within minutes.
const BYTES_PER_KEY: u64 = 64 << 30;

/// The key of one direction of one stream. It is never printed.
#[derive(Clone, Serialize, Deserialize)]
pub struct Key(#[serde(with = "serde_bytes")] pub [u8; KEY_BYTES]);

/// The sealing or the opening end of a sequence of records. No two may seal with the same [`Key`].
pub struct Cipher {
    /// `None` after a failure, so that nobody gets a second try at a forgery.
    key: Option<Box<LessSafeKey>>,
    next_record: u64,
    bytes_under_key: u64,
}

impl Cipher {
    /// Starts at the first record.
    pub fn new(key: &Key) -> Self {
        Self { key: expand(key), next_record: 0, bytes_under_key: 0 }
    }

    /// Encrypts the next record in place. Its last [`TAG_BYTES`] are room for the tag.
    ///
    /// # Errors
    /// If it has no such room, or is longer than AES-GCM allows.
    pub fn seal(&mut self, record: &mut [u8]) -> Result<()> {
        let (text, room) = record.split_last_chunk_mut().ok_or_else(unsealable)?;
        *room = self.seal_text(text)?;
        Ok(())
    }

    /// The same, for a record whose tag is kept apart. It gives that.
    ///
    /// # Errors
    /// If the text is longer than AES-GCM allows.
    pub fn seal_text(&mut self, text: &mut [u8]) -> Result<[u8; TAG_BYTES]> {
        let key = self.key.as_ref().ok_or_else(unsealable)?;
        let tag = key.seal_in_place_separate_tag(nonce(self.next_record), Aad::empty(), text);
        let tag = tag.ok().and_then(|tag| tag.as_ref().try_into().ok()).ok_or_else(unsealable)?;
        self.count(text.len() + TAG_BYTES);
        Ok(tag)
    }

    /// Checks and decrypts the next record in place, and gives its text.
    ///
    /// # Errors
    /// [`Corrupt`](crate::ErrorKind::Corrupt) unless it is exactly what was sealed next. All later calls then fail too.
    pub fn open<'a>(&mut self, record: &'a mut [u8]) -> Result<&'a [u8]> {
        let Some((text, tag)) = record.split_last_chunk_mut() else {
            self.key = None;
            return Err(altered());
        };
        self.open_text(text, *tag)?;
        Ok(text)
    }

    /// The same, for a record whose tag is kept apart.
    ///
    /// # Errors
    /// As for [`open`](Self::open).
    pub fn open_text(&mut self, text: &mut [u8], tag: [u8; TAG_BYTES]) -> Result<()> {
        let key = self.key.take().ok_or_else(altered)?;
        key.open_in_place_separate_tag(nonce(self.next_record), Aad::empty(), tag.into(), text, 0..)
            .map_err(|_| altered())?;
        self.key = Some(key);
        self.count(text.len() + TAG_BYTES);
        Ok(())
    }

    fn count(&mut self, record_len: usize) {
        self.next_record += 1;
        self.bytes_under_key += record_len as u64;
        if self.bytes_under_key >= BYTES_PER_KEY {
            self.key = self.key.as_deref().and_then(next_key);
            self.bytes_under_key = 0;
        }
    }
}

fn expand(key: &Key) -> Option<Box<LessSafeKey>> {
    Some(Box::new(LessSafeKey::new(UnboundKey::new(&AES_256_GCM, &key.0).ok()?)))
}

/// Noise's `REKEY`: zeros, encrypted under the nonce that no record reaches.
fn next_key(key: &LessSafeKey) -> Option<Box<LessSafeKey>> {
    let mut next = Key([0; KEY_BYTES]);
    let _tag = key.seal_in_place_separate_tag(nonce(u64::MAX), Aad::empty(), &mut next.0).ok()?;
    expand(&next)
}

fn nonce(record: u64) -> Nonce {
    let mut bytes = [0; NONCE_LEN];
    bytes[4..].copy_from_slice(&record.to_be_bytes());
    Nonce::assume_unique_for_key(bytes)
}

fn unsealable() -> Error {
    error!(Invalid, "a record cannot be encrypted")
}

fn altered() -> Error {
    error!(Corrupt, "encrypted bytes were altered on their way; check the network between the two")
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Key").finish_non_exhaustive()
    }
}

impl fmt::Debug for Cipher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cipher").field("next_record", &self.next_record).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::super::noise;
    use super::*;

    fn sealed(cipher: &mut Cipher, text: &[u8]) -> Vec<u8> {
        let mut record = [text, &[0; TAG_BYTES]].concat();
        cipher.seal(&mut record).unwrap();
        record
    }

    #[test]
    fn snow_opens_our_records_before_and_after_a_change_of_key() {
        let builder = |seed| noise::builder(&[7; 32], b"", [seed; 32]).unwrap();
        let mut dialler = builder(1).build_initiator().unwrap();
        let mut listener = builder(2).build_responder().unwrap();
        noise::read(&mut listener, &noise::write(&mut dialler, b"").unwrap()).unwrap();
        noise::read(&mut dialler, &noise::write(&mut listener, b"").unwrap()).unwrap();
        let mut ours = noise::split(dialler).sealing;
        let mut theirs = listener.into_transport_mode().unwrap();
        let mut text = [0; 64];
        ours.bytes_under_key = BYTES_PER_KEY - 2 * (3 + TAG_BYTES as u64);
        for record in [b"one", b"two", b"new", b"key"] {
            if record == b"new" {
                theirs.rekey_incoming();
            }
            let len = theirs.read_message(&sealed(&mut ours, record), &mut text).unwrap();
            assert_eq!(&text[..len], record);
        }
    }

    #[test]
    fn the_opening_end_changes_its_key_at_the_same_record() {
        let nearly_spent = || Cipher { bytes_under_key: BYTES_PER_KEY - 20, ..Cipher::new(&Key([1; 32])) };
        let mut sealing = nearly_spent();
        let mut opening = nearly_spent();
        for _ in 0..4 {
            assert_eq!(opening.open(&mut sealed(&mut sealing, b"abc")), Ok(&b"abc"[..]));
        }
        assert!(opening.bytes_under_key < 100);
    }

    #[test]
    fn after_a_forgery_not_even_the_right_record_opens() {
        let mut right = sealed(&mut Cipher::new(&Key([1; 32])), b"abc");
        let mut opening = Cipher::new(&Key([1; 32]));
        assert_eq!(opening.open(&mut [0; 3]), Err(altered()));
        assert_eq!(opening.open(&mut right), Err(altered()));
    }
}
