//! The keys and values in the text of a settings file.

use std::collections::BTreeMap;

use disagg_core::{Error, Result, ensure, error};

const VERSION: &str = "1";

/// Each key in lower case, with its value as a variable would spell it, so that both go through one parser.
pub(super) fn parse(text: &str) -> Result<BTreeMap<String, String>> {
    let table: toml::Table = text.parse().map_err(|cause| explain(text, &cause))?;
    let mut values = BTreeMap::new();
    for (key, value) in &table {
        let key = key.to_ascii_lowercase();
        ensure!(!values.contains_key(&key), Invalid, "{key} is set twice");
        values.insert(key, as_text(value));
    }
    let version = values.remove("version").unwrap_or(VERSION.into());
    ensure!(
        version == VERSION,
        Invalid,
        "version is {version:?}, but this build reads version {VERSION} only"
    );
    Ok(values)
}

fn as_text(value: &toml::Value) -> String {
    match value {
        toml::Value::String(text) => text.clone(),
        toml::Value::Integer(number) => number.to_string(),
        toml::Value::Float(number) => format!("{number:?}"),
        toml::Value::Boolean(flag) => flag.to_string(),
        toml::Value::Array(items) => items.iter().map(as_text).collect::<Vec<_>>().join(","),
        other => format!("a {}", other.type_str()),
    }
}

/// It never quotes the line, which may hold a secret.
fn explain(text: &str, cause: &toml::de::Error) -> Error {
    let before = cause.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
    let index = before.matches('\n').count();
    let line = text.lines().nth(index).unwrap_or_default();
    let advice = advice_on(line).map_or(String::new(), |advice| format!("; {advice}"));
    error!(Invalid, "line {} is not TOML: {}{advice}", index + 1, cause.message())
}

/// For the mistakes that come of typing a value as in a shell, or of pasting from a page.
fn advice_on(line: &str) -> Option<&'static str> {
    let line = line.split('#').next()?;
    if line.starts_with("```") {
        return Some("remove Markdown's fences");
    }
    if line.contains(|character: char| character.is_whitespace() && !character.is_ascii()) {
        return Some("it has a no-break space or the like, so type its spaces again");
    }
    if line.contains(['“', '”', '‘', '’']) {
        return Some("use straight quotes");
    }
    let value = line.split_once('=')?.1.trim();
    if ["True", "False", "TRUE", "FALSE"].contains(&value) {
        return Some("write true and false in lower case");
    }
    let is_plain = value.contains(['"', '\'']) || value.parse::<toml::Value>().is_ok();
    (!is_plain).then_some("put a value with a unit or a name in quotes, as in lease_ms = \"30s\"")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_that_is_not_toml_gets_the_advice_that_fits_it() {
        for (line, ending) in [
            ("lease_ms = 30s", r#"in quotes, as in lease_ms = "30s""#),
            ("bind = 10.0.0.7 # the pod's", r#"in quotes, as in lease_ms = "30s""#),
            ("bind\u{a0}= 'eth0'", "type its spaces again"),
            ("bind = “eth0”", "use straight quotes"),
            ("overlap = False", "in lower case"),
            ("```toml", "remove Markdown's fences"),
            ("strict = false", "duplicate key"),
        ] {
            let error = parse(&format!("strict = true\n{line}\n")).unwrap_err().to_string();
            assert!(error.starts_with("line 2 is not TOML") && error.ends_with(ending), "{error}");
        }
    }
}
