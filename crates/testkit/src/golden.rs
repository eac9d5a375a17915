//! Checks messages against golden files, which pin what a released build sends.
//!
//! A file is JSON, with a list of examples under each name. It stands for MessagePack, so a text that starts with `0x`
//! is bytes, and a key of digits is a number. A released file never changes: a message may only gain fields.

use disagg_core::wire;
use rmpv::Value;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value as Json;

/// Reads the examples under `name` as a `T`, and checks that writing each again loses nothing.
pub fn messages<T: Serialize + DeserializeOwned>(file: &str, name: &str) -> Vec<T> {
    let file: Json = serde_json::from_str(file).unwrap();
    let read = |example: &Json| {
        let old = packed(example);
        let mut bytes = Vec::new();
        rmpv::encode::write_value(&mut bytes, &old).unwrap();
        let message = wire::decode(&bytes).unwrap_or_else(|error| panic!("{name}: {old}: {error}"));
        let new = rmpv::decode::read_value(&mut &wire::to_body(&message).unwrap()[..]).unwrap();
        assert!(includes(&new, &old), "{name}: {old} is now written as {new}");
        message
    };
    file[name].as_array().unwrap_or_else(|| panic!("no examples of {name}")).iter().map(read).collect()
}

fn packed(json: &Json) -> Value {
    match json {
        Json::Null => Value::Nil,
        Json::Bool(value) => (*value).into(),
        Json::Number(number) => match number.as_u64() {
            Some(integer) => integer.into(),
            None => (number.as_f64().unwrap() as f32).into(),
        },
        Json::String(text) => match text.strip_prefix("0x") {
            Some(hex) => Value::Binary(bytes_from_hex(hex)),
            None => text.as_str().into(),
        },
        Json::Array(list) => list.iter().map(packed).collect(),
        Json::Object(map) => {
            let key = |key: &str| key.parse::<u64>().map_or_else(|_| key.into(), Value::from);
            Value::Map(map.iter().map(|(name, value)| (key(name), packed(value))).collect())
        }
    }
}

fn bytes_from_hex(hex: &str) -> Vec<u8> {
    (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap()).collect()
}

/// Whether `new` equals `old`, apart from fields that it has gained.
fn includes(new: &Value, old: &Value) -> bool {
    match (new, old) {
        (Value::Map(new), Value::Map(old)) => {
            old.iter().all(|(key, old)| new.iter().any(|(other, new)| key == other && includes(new, old)))
        }
        (Value::Array(new), Value::Array(old)) => {
            new.len() == old.len() && new.iter().zip(old).all(|(new, old)| includes(new, old))
        }
        _ => new == old,
    }
}

#[cfg(test)]
mod tests {
    use disagg_core::planner::Wanted;

    #[test]
    #[should_panic(expected = "is now written as")]
    fn a_field_that_is_no_longer_written_is_found() {
        super::messages::<Wanted>(r#"{"a": [{"prompt_tokens": 1, "cached_tokens": 0, "gone": 2}]}"#, "a");
    }
}
