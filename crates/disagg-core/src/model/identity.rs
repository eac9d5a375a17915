//! What tells two models of one shape apart: a name that was given, or else fingerprints.

use std::collections::BTreeMap;

use serde::Serialize;
use sha2::{Digest, Sha256};

use super::{MAX_NAME_BYTES, Model};
use crate::{Result, ensure, error};

/// An engine gives one for each key of a config and each kind of weight, which is a few hundred.
const MAX_FINGERPRINTS: usize = 2048;
/// How many differences a refusal spells out.
const MAX_QUOTED: usize = 4;

/// Named values that shape a cache's contents, such as a rotary base or a digest of some weights.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(transparent)]
pub(super) struct Fingerprints {
    values: BTreeMap<String, String>,
    /// Stands for all the values. It is empty if there are none.
    #[serde(skip)]
    digest: String,
}

impl Fingerprints {
    pub fn is_empty(&self) -> bool {
        self.values.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&String, &String)> {
        self.values.iter()
    }
}

impl Model {
    /// Names the model. The name replaces its fingerprints, and only a peer of the same
    /// [`identity`](Self::identity) is accepted.
    ///
    /// An empty name is no name. The end of one that exceeds 256 bytes is replaced by a digest.
    #[must_use]
    pub fn with_identity(self, identity: impl Into<String>) -> Self {
        let name = shorten(identity.into());
        let fingerprints = if name.is_empty() { self.fingerprints } else { Fingerprints::default() };
        Self { name, fingerprints, ..self }
    }

    /// Adds fingerprints: named values that shape the cache's contents, such as a digest of the weights.
    ///
    /// Two peers must agree on every fingerprint that both have. A model from a config has that config's
    /// already, and one that was [named](Self::with_identity) takes none. A name that is given again takes
    /// the new value. The end of a name or value that exceeds 256 bytes is replaced by a digest.
    ///
    /// # Errors
    /// If the model would have more than 2,048.
    pub fn with_fingerprints(
        self,
        fingerprints: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
    ) -> Result<Self> {
        if !self.name.is_empty() {
            return Ok(self);
        }
        let mut values = self.fingerprints.values;
        for (name, value) in fingerprints {
            values.insert(shorten(name.into()), shorten(value.into()));
            ensure!(
                values.len() <= MAX_FINGERPRINTS,
                Invalid,
                "a model has at most {MAX_FINGERPRINTS} fingerprints"
            );
        }
        let digest = if values.is_empty() {
            String::new()
        } else {
            digest(values.iter().flat_map(|(name, value)| [name, value]))
        };
        Ok(Self { fingerprints: Fingerprints { values, digest }, ..self })
    }

    /// The name given to [`with_identity`](Self::with_identity), or else a digest of the
    /// [fingerprints](Self::with_fingerprints). It is empty for a model that was only described by hand.
    pub fn identity(&self) -> &str {
        if self.name.is_empty() { &self.fingerprints.digest } else { &self.name }
    }

    pub(super) fn check_identity(&self, other: &Self, [we, they]: [&str; 2]) -> Result<()> {
        // Whoever names a model asks for a check, which a peer without that name cannot pass.
        if !self.name.is_empty() || !other.name.is_empty() {
            let ours = self.identity();
            let theirs = other.identity();
            ensure!(
                ours == theirs,
                Mismatch,
                "{we} has model identity {ours:?}, {they} has {theirs:?}; serve the same model under the same identity"
            );
            return Ok(());
        }
        let mut differences = Vec::new();
        for (name, ours) in &self.fingerprints.values {
            if let Some(theirs) = other.fingerprints.values.get(name)
                && theirs != ours
            {
                let [name, ours, theirs] =
                    [name, ours, theirs].map(|text| text.replace(char::is_control, " "));
                differences.push(format!("{name} is {ours} and {theirs}"));
            }
        }
        if differences.is_empty() {
            return Ok(());
        }
        if differences.len() > MAX_QUOTED {
            let more = differences.drain(MAX_QUOTED..).count();
            differences.push(format!("{more} more differ"));
        }
        Err(error!(
            Mismatch,
            "{we} and {they} differ in model identity: {}; serve the same model, or give both one identity if \
             their caches are interchangeable",
            differences.join("; ")
        ))
    }
}

/// 128 bits of SHA-256, in hexadecimal.
fn digest<'a>(parts: impl IntoIterator<Item = &'a String>) -> String {
    let mut hash = Sha256::new();
    for part in parts {
        hash.update((part.len() as u64).to_le_bytes());
        hash.update(part);
    }
    hash.finalize()[..16].iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Cuts a text to `MAX_NAME_BYTES`. A digest replaces its end, so that different texts stay different.
fn shorten(text: String) -> String {
    if text.len() <= MAX_NAME_BYTES {
        return text;
    }
    let end = format!("...{}", digest([&text]));
    format!("{}{end}", &text[..text.floor_char_boundary(MAX_NAME_BYTES - end.len())])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::DType;

    fn by_hand() -> Model {
        Model::attention(2, 4, 16, DType::Bf16).unwrap()
    }

    fn with(fingerprints: &[(&str, &str)]) -> Model {
        by_hand().with_fingerprints(fingerprints.iter().copied()).unwrap()
    }

    /// The refusal, which must not depend on which side asks.
    fn refusal(a: &Model, b: &Model) -> Option<String> {
        let result = a.check_same(b, ["A", "B"]);
        assert_eq!(result.is_ok(), b.check_same(a, ["B", "A"]).is_ok());
        result.err().map(|error| error.to_string())
    }

    #[test]
    fn fingerprints_are_compared_where_both_sides_have_them() {
        let base = with(&[("rope", "1"), ("weights", "base")]);
        for same in [by_hand(), with(&[("rope", "1")]), with(&[("weights", "base"), ("more", "x")])] {
            assert_eq!(refusal(&base, &same), None);
        }
        let error = refusal(&base, &with(&[("rope", "1"), ("weights", "tuned")])).unwrap();
        assert!(error.contains("A and B differ in model identity: weights is base and tuned;"), "{error}");
    }

    #[test]
    fn a_refusal_counts_the_differences_that_it_does_not_quote() {
        let all = |value| by_hand().with_fingerprints((0..9).map(|name| (name.to_string(), value))).unwrap();
        let error = refusal(&all("a"), &all("b")).unwrap();
        assert!(error.contains("3 is a and b; 5 more differ"), "{error}");
    }

    #[test]
    fn a_name_overrides_fingerprints_and_both_sides_must_have_it() {
        let named = with(&[("weights", "bf16")]).with_identity("prod");
        assert_eq!(refusal(&named, &with(&[("weights", "fp8")]).with_identity("prod")), None);
        assert_eq!(named.clone().with_fingerprints([("weights", "other")]).unwrap(), named);
        for other in [by_hand(), with(&[("weights", "bf16")]), by_hand().with_identity("test")] {
            assert!(refusal(&named, &other).unwrap().contains(r#"A has model identity "prod""#));
        }
    }

    #[test]
    fn a_model_by_hand_can_take_another_models_identity() {
        let read = Model::named("gpt2", DType::Bf16).unwrap();
        let described = Model::attention(12, 12, 64, DType::Bf16).unwrap();
        assert_eq!(refusal(&read, &described.with_identity(read.identity())), None);
    }

    #[test]
    fn an_empty_name_turns_no_check_off() {
        let [a, b] = ["a", "b"].map(|weights| with(&[("weights", weights)]).with_identity(""));
        assert!(refusal(&a, &b).is_some());
    }

    #[test]
    fn an_identity_survives_more_buffers_and_the_wire() {
        for model in [with(&[("weights", "base")]), by_hand().with_identity("é".repeat(500))] {
            let sent = rmp_serde::to_vec_named(&model.clone().with_buffers([]).unwrap()).unwrap();
            assert_eq!(rmp_serde::from_slice::<Model>(&sent).unwrap(), model);
        }
    }

    #[test]
    fn long_identities_are_bounded_and_still_told_apart() {
        let [a, b] = ["a", "b"].map(|end| "é".repeat(5000) + end);
        assert!(by_hand().with_identity(&a).identity().len() <= MAX_NAME_BYTES);
        assert!(refusal(&by_hand().with_identity(&a), &by_hand().with_identity(&b)).is_some());
        assert!(refusal(&with(&[("weights", &a)]), &with(&[("weights", &b)])).unwrap().len() < 1000);
        let endless = by_hand().with_fingerprints((0_u64..).map(|name| (name.to_string(), "")));
        assert!(endless.unwrap_err().to_string().contains("at most 2048"));
    }
}
