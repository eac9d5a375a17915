//! One JSON object of a config, with getters whose errors name the key by its whole path.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::RangeInclusive;

use jiter::{Jiter, JiterError, Peek};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::{Error, Result, ensure, error};

/// Enough for an entry per layer, twice over.
const MAX_KEYS: usize = 8192;
/// Enough for an indented list with an entry per layer.
const MAX_VALUE_BYTES: usize = 512 << 10;
const MAX_QUOTED_CHARS: usize = 60;

/// Values stay as text until asked for, so that the bulk of a large file costs no memory.
pub(super) struct Section<'a> {
    /// The keys that lead here, each followed by a dot.
    path: String,
    values: BTreeMap<String, &'a str>,
    /// Whether sizes that equal the class's defaults may have been left out on saving.
    pub sparse: bool,
}

impl<'a> Section<'a> {
    pub fn parse(text: &'a str) -> Result<Self> {
        let mut json = Jiter::new(text.as_bytes()).with_allow_inf_nan();
        let malformed = |cause: JiterError| {
            let cause = cause.description(&Jiter::new(text.as_bytes()));
            error!(Invalid, "the model config is not valid JSON: {cause}")
        };
        let first = json.peek().map_err(malformed)?;
        ensure!(first == Peek::Object, Invalid, "the model config is not a JSON object: {}", excerpt(text));
        let mut values = BTreeMap::new();
        let mut next = json.known_object().map_err(malformed)?.map(str::to_owned);
        while let Some(key) = next {
            let start = json.current_index();
            json.next_skip().map_err(malformed)?;
            // Of two equal keys the later wins, as in Python.
            values.insert(key, text[start..json.current_index()].trim());
            ensure!(
                values.len() <= MAX_KEYS,
                Invalid,
                "an object in a model config has at most {MAX_KEYS} keys"
            );
            next = json.next_key().map_err(malformed)?.map(str::to_owned);
        }
        json.finish().map_err(malformed)?;
        Ok(Self { path: String::new(), values, sparse: false })
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.values.keys().map(String::as_str)
    }

    /// Whether the key is written, even as null.
    pub fn mentions(&self, key: &str) -> bool {
        self.values.contains_key(key)
    }

    /// Whether the key is written, and not as null.
    pub fn has(&self, key: &str) -> bool {
        self.raw(key).is_some()
    }

    /// The first of a setting's spellings that is present. If none is, it gives the first, for an error to name.
    pub fn spelling<'k>(&self, keys: &[&'k str]) -> &'k str {
        keys.iter().find(|key| self.has(key)).unwrap_or(&keys[0])
    }

    pub fn child(&self, key: &str) -> Result<Option<Self>> {
        let Some(raw) = self.raw(key) else { return Ok(None) };
        if !raw.starts_with('{') {
            return Err(self.wrong(key, "it must be an object"));
        }
        Ok(Some(Self { path: format!("{}{key}.", self.path), ..Self::parse(raw)? }))
    }

    pub fn string(&self, key: &str) -> Result<Option<String>> {
        self.get(key, "a string")
    }

    pub fn flag(&self, key: &str) -> Result<Option<bool>> {
        self.get(key, "true or false")
    }

    /// A list with one entry for each of `layers` layers.
    pub fn per_layer<T: DeserializeOwned>(&self, key: &str, layers: u32) -> Result<Option<Vec<T>>> {
        match self.get::<Vec<T>>(key, "a list with an entry for each layer")? {
            Some(list) if list.len() != layers as usize => {
                let name = self.name(key);
                let entries = list.len();
                Err(error!(Invalid, "{name} has {entries} entries, but the model has {layers} layers"))
            }
            list => Ok(list),
        }
    }

    /// A value of any type; `None` if it is absent or null.
    pub fn get<T: DeserializeOwned>(&self, key: &str, expected: &str) -> Result<Option<T>> {
        let Some(raw) = self.raw(key) else { return Ok(None) };
        ensure!(raw.len() <= MAX_VALUE_BYTES, Invalid, "{} exceeds {MAX_VALUE_BYTES} bytes", self.name(key));
        serde_json::from_str(raw).map_err(|_| self.wrong(key, format_args!("it must be {expected}")))
    }

    /// Whatever is written, even null. A value that is too long, or is not strict JSON, comes as its text.
    pub fn value(&self, key: &str) -> Option<Value> {
        let raw = self.values.get(key)?;
        match self.get::<Value>(key, "JSON") {
            Ok(value) => Some(value.unwrap_or_default()),
            Err(_) => Some(Value::String(raw.chars().filter(|letter| !letter.is_whitespace()).collect())),
        }
    }

    /// A whole number; `None` if it is absent or null.
    pub fn number(&self, key: &str, range: RangeInclusive<u32>) -> Result<Option<u32>> {
        let Some(raw) = self.raw(key) else { return Ok(None) };
        match raw.parse() {
            Ok(number) if range.contains(&number) => Ok(Some(number)),
            _ => {
                let (min, max) = range.into_inner();
                Err(self.wrong(key, format_args!("it must be a whole number from {min} to {max}")))
            }
        }
    }

    pub fn positive(&self, key: &str) -> Result<Option<u32>> {
        self.number(key, 1..=u32::MAX)
    }

    /// A number that real files omit. Absence means the class's default, whereas null means none.
    pub fn setting(&self, key: &str, default: Option<u32>) -> Result<Option<u32>> {
        if self.mentions(key) { self.positive(key) } else { Ok(default) }
    }

    /// A number that every saved config has, unless it is sparse.
    pub fn size(&self, key: &str, default: u32) -> Result<u32> {
        self.setting(key, self.sparse.then_some(default))?.ok_or_else(|| self.missing(key))
    }

    /// A [size](Self::size) of at most `max`.
    pub fn size_up_to(&self, key: &str, default: u32, max: u32) -> Result<u32> {
        // This only checks the range; `size` also knows the default.
        self.number(key, 1..=max)?;
        self.size(key, default)
    }

    pub fn missing(&self, key: &str) -> Error {
        let state = if self.mentions(key) { "null" } else { "missing" };
        error!(Invalid, "{} is {state}, and the cache's shape depends on it", self.name(key))
    }

    /// Refuses the key's value, quoting it.
    pub fn wrong(&self, key: &str, why: impl Display) -> Error {
        let value = self.values.get(key).map_or_else(|| "missing".to_owned(), |raw| excerpt(raw));
        error!(Invalid, "{} is {value}: {why}", self.name(key))
    }

    /// Refuses a config that may well be right, but that this reader cannot turn into buffers.
    pub fn unsupported(&self, key: &str, why: impl Display) -> Error {
        self.wrong(
            key,
            format_args!(
                "{why}; describe the model's cache by hand: with `Model::new`, with `Model` in Python, or to the \
                 command with --layers"
            ),
        )
    }

    pub fn name(&self, key: &str) -> String {
        format!("`{}{key}`", self.path)
    }

    fn raw(&self, key: &str) -> Option<&'a str> {
        self.values.get(key).copied().filter(|raw| *raw != "null")
    }
}

/// The start of `text`, on one line.
fn excerpt(text: &str) -> String {
    let mut characters = text.split_whitespace().flat_map(|word| " ".chars().chain(word.chars())).skip(1);
    let start: String = characters.by_ref().take(MAX_QUOTED_CHARS).collect();
    if characters.next().is_some() { start + "..." } else { start }
}
